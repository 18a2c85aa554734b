//! What /proc tells about other processes.

use std::collections::HashMap;
use std::fs;

/// The fields of `/proc/PID/stat` that this crate uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stat {
    pub pid: i32,
    /// The program's name, cut to 15 bytes by the kernel.
    pub name: String,
    pub is_zombie: bool,
    pub parent: i32,
    pub group: i32,
    /// The process group in the foreground of its terminal, or -1 if it has none.
    pub foreground: i32,
    /// Clock ticks since boot. With `pid`, it names a process even after ids are reused.
    pub started: u64,
    /// Bit `n - 1` is set if the process has a handler for signal `n`.
    pub handlers: u64,
}

impl Stat {
    pub fn read(pid: i32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        Self::parse(&String::from_utf8_lossy(&bytes))
    }

    /// Every visible process.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
    }

    pub fn is_still_running(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started && !now.is_zombie)
    }

    fn parse(text: &str) -> Option<Self> {
        // The name may itself hold spaces and parentheses.
        let (pid, rest) = text.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3);
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.to_owned(),
            is_zombie: *field(3)? == "Z",
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            foreground: field(8)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
            handlers: field(34)?.parse().ok()?,
        })
    }
}

/// The environment that a process was started with; empty where it may not be read.
pub(crate) fn initial_environment(pid: i32) -> HashMap<String, String> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .split('\0')
        .filter_map(|entry| entry.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let text = "42 (a) R 7 (b) S 9 40 40 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 5150 \
                    2560000 220 18446744073709551615 1 1 1 0 0 0 0 0 16386 0 0 0 17 1 0 0\n";
        let stat = Stat::parse(text).unwrap();
        assert_eq!(stat.name, "a) R 7 (b");
        assert_eq!((stat.pid, stat.parent, stat.started), (42, 9, 5150));
        assert_eq!((stat.group, stat.handlers), (40, 16386));
    }
}
