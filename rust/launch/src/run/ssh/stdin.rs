//! Reading the launcher's stdin for a rank 0 on another host.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read};
use rustix::process::{Pid, getppid};
use rustix::stdio::stdin;

use crate::procfs::Stat;

/// How often a job in the background looks whether it has been given the terminal.
const BACKGROUND_TICK: Duration = Duration::from_millis(100);

/// Copies stdin to `pipe` in a thread: others share that file, so it must stay blocking.
pub(super) fn forward(pipe: OwnedFd) -> io::Result<()> {
    let front = io::stdin().is_terminal().then(getppid).flatten();
    let copy = move || -> io::Result<()> {
        let (mut pipe, mut bytes) = (File::from(pipe), vec![0; 64 << 10]);
        loop {
            let _ = poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None);
            // Job control does not stop a reader in another session from taking the shell's input.
            if front.is_some_and(is_in_background) {
                thread::sleep(BACKGROUND_TICK);
                continue;
            }
            match read(stdin(), &mut bytes[..]) {
                Ok(count @ 1..) => pipe.write_all(&bytes[..count])?,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => return Ok(()),
            }
        }
    };
    thread::Builder::new().spawn(copy).map(drop)
}

fn is_in_background(process: Pid) -> bool {
    let stat = Stat::read(process.as_raw_pid());
    stat.is_some_and(|stat| stat.foreground > 0 && stat.foreground != stat.group)
}
