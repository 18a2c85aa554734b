//! Marks each line of a rank's output with its origin, and copies that output to the rank's files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem;
use std::path::PathBuf;

/// How a job's output is marked.
#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// Whether the local time comes before each `[3]<stdout>:`.
    pub has_time: bool,
    /// Where each rank's host keeps `rank.3/stdout` and `rank.3/stderr`.
    pub folder: Option<PathBuf>,
}

impl Labels {
    /// For the stdout and the stderr of a process, in a job that began with `size` ranks.
    pub(super) fn open(&self, process: usize, size: usize) -> io::Result<[Labeller; 2]> {
        let width = size.saturating_sub(1).to_string().len();
        let folder = (self.folder.as_ref()).map(|it| it.join(format!("rank.{process:0width$}")));
        let labeller = |stream: &str| {
            let create = |folder: &PathBuf| {
                let path = folder.join(stream);
                let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
                file.map_err(|it| {
                    io::Error::other(format!("cannot write {}: {it}", path.display()))
                })
            };
            io::Result::Ok(Labeller {
                label: format!("[{process}]<{stream}>:"),
                has_time: self.has_time,
                last: b'\n',
                copy: folder.as_ref().map(create).transpose()?,
                error: None,
            })
        };
        Ok([labeller("stdout")?, labeller("stderr")?])
    }
}

/// Of one stream.
pub(super) struct Labeller {
    label: String,
    has_time: bool,
    last: u8,
    copy: Option<File>,
    /// Why the copy was given up.
    pub error: Option<io::Error>,
}

impl Labeller {
    /// The stream's next `bytes` with their labels. A line that `\r` redraws gets its label again.
    pub fn apply(&mut self, bytes: &[u8]) -> Vec<u8> {
        let time = self.has_time.then(local_time).unwrap_or_default();
        let mut out = Vec::with_capacity(bytes.len() + self.label.len());
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let before = mem::replace(&mut self.last, piece[piece.len() - 1]);
            if before == b'\n' || (before == b'\r' && !matches!(piece, b"\r" | b"\n")) {
                out.extend(time.bytes().chain(self.label.bytes()));
            }
            out.extend_from_slice(piece);
        }
        if let Some(Err(error)) = self.copy.as_mut().map(|file| file.write_all(&out)) {
            (self.copy, self.error) = (None, Some(error));
        }
        out
    }
}

/// As in `Thu Jan  7 09:05:00 2027`.
fn local_time() -> String {
    let mut text = [0_u8; 64];
    // SAFETY: all zeroes are a valid `tm`, the format ends in a NUL, and the length is the buffer's.
    let length = unsafe {
        let mut parts = mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut parts);
        libc::strftime(
            text.as_mut_ptr().cast(),
            text.len(),
            c"%a %b %e %T %Y".as_ptr(),
            &parts,
        )
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_do_not_depend_on_how_the_stream_is_cut() {
        let text = b"one\n\ntwo\r\n10%\r\r20%\nend";
        let expected = "#one\n#\n#two\r\n#10%\r\r#20%\n#end".replace('#', "[7]<stderr>:");
        for cut in 1..=text.len() {
            let [_, mut labeller] = Labels::default().open(7, 8).unwrap();
            let out = Vec::from_iter(text.chunks(cut).flat_map(|it| labeller.apply(it)));
            assert_eq!(String::from_utf8_lossy(&out), expected);
        }
    }
}
