//! The Unix sockets of a meeting: who is at the other end, passing a file, and staying out of
//! forked children.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use alcoll_core::lock;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_OVER_FORK: std::cell::Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { std::cell::Cell::new(None) };
}

/// A socket that a forked child does not share. A child that kept a listener would keep its name
/// taken, and the job's next start-up would wait for it in vain.
pub struct Socket(Option<OwnedFd>);

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(lock(&OPEN)));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

extern "C" fn in_child() {
    for &descriptor in HELD_OVER_FORK.take().iter().flat_map(|open| open.iter()) {
        // SAFETY: these calls are async-signal-safe. The number stays in use for its owner.
        unsafe {
            let unbound = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
            libc::dup3(unbound, descriptor, libc::O_CLOEXEC);
            libc::close(unbound);
        }
    }
}

impl Socket {
    pub fn new() -> Result<Self, Errno> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only lock and replace descriptors, and are never unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut open = lock(&OPEN);
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        open.push(socket.as_raw_fd());
        Ok(Self(Some(socket)))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("taken only by drop").as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut open = lock(&OPEN);
        open.retain(|&descriptor| descriptor != self.as_fd().as_raw_fd());
        self.0.take();
    }
}

pub fn is_our_user(socket: impl AsFd) -> bool {
    // Not through rustix, which fails on the pid 0 of a peer in another PID namespace.
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the option fills a `ucred`, whose size is passed.
    unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        ) == 0
            && peer.uid == libc::geteuid()
    }
}

pub fn send_file(socket: impl AsFd, file: BorrowedFd<'_>) -> Result<(), Errno> {
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(
        socket,
        &[IoSlice::new(b".")],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// `None` if the other end hung up first.
pub fn receive_file(socket: impl AsFd) -> Result<Option<OwnedFd>, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match file {
        // The kernel drops a descriptor for which this process has no room.
        None if message.bytes > 0 => Err(Errno::MFILE),
        file => Ok(file),
    }
}
