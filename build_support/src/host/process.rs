//! Runs a program for a bounded time.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

const OUTPUT_LIMIT: u64 = 1 << 20;
const QUOTED_LINES: usize = 6;

pub(super) fn run(program: &Path, args: &[&str], timeout: Duration) -> Result<String, String> {
    let deadline = Instant::now() + timeout;
    let mut child = Command::new(program)
        .args(args)
        // Versions are read from English text.
        .env("LC_MESSAGES", "C")
        .env("LANGUAGE", "C")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot be run: {error}"))?;
    let stdout = drain(child.stdout.take().expect("stdout is piped"));
    let stderr = drain(child.stderr.take().expect("stderr is piped"));

    let status = loop {
        match child.try_wait() {
            Ok(Some(status)) => break status,
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
            _ => {
                let _ = child.kill();
                let _ = child.wait();
                return Err(format!("did not finish within {timeout:?}"));
            }
        }
    };
    // A process that the program left behind may hold the pipes open.
    let text = |pipe: Receiver<String>| {
        let left = deadline.saturating_duration_since(Instant::now());
        pipe.recv_timeout(left).unwrap_or_default()
    };
    if status.success() {
        return Ok(text(stdout));
    }
    // Some wrapper scripts complain on standard output.
    let complaint = [stderr, stdout]
        .into_iter()
        .map(|pipe| last_lines(&text(pipe)))
        .find(|complaint| !complaint.is_empty());
    Err(match complaint {
        Some(complaint) => format!("failed ({status}): {complaint}"),
        None => format!("failed ({status}) and printed nothing"),
    })
}

fn drain(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.take(OUTPUT_LIMIT).read_to_end(&mut bytes);
        let _ = sender.send(String::from_utf8_lossy(&bytes).into_owned());
    });
    receiver
}

/// The end of `text` on one line, without the rules that Open MPI draws around its messages.
fn last_lines(text: &str) -> String {
    let lines: Vec<&str> = text
        .lines()
        .map(str::trim)
        .filter(|line| line.chars().any(char::is_alphanumeric))
        .collect();
    lines[lines.len().saturating_sub(QUOTED_LINES)..]
        .join(" ")
        .replace(char::is_control, " ")
}
