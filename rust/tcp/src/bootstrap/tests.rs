//! Whole meetings over loopback, with all ranks in one thread.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::*;

/// A job whose rank 0 listens already, and whose ranks have yet to come.
struct Job {
    address: Address,
    size: usize,
    listener: Option<Listener>,
    ranks: Vec<(Option<Meeting>, Option<Result<Met>>)>,
}

impl Job {
    fn new(size: usize) -> Self {
        let mut address = Address::new("127.0.0.1", 0).unwrap();
        let listener = Listener::at(&address).unwrap();
        address.port = listener.port;
        Self {
            address,
            size,
            listener: Some(listener),
            ranks: Vec::new(),
        }
    }

    fn add(&mut self, rank: usize, change: impl FnOnce(&mut Rendezvous)) {
        let mut rendezvous = Rendezvous {
            address: self.address.clone(),
            secret: Secret::given(b"secret").unwrap(),
            job: String::new(),
            settings: 0,
            rank,
            size: self.size,
            host: rank as u64 % 3,
            ports: Ports::default(),
            own: None,
            is_port_reused: false,
            rival: None,
        };
        change(&mut rendezvous);
        let listener = self.listener.take_if(|_| rank == 0);
        self.ranks
            .push((Some(Meeting::new(rendezvous, listener).unwrap()), None));
    }

    /// Until the last `count` that were added have ended.
    fn run(&mut self, count: usize) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self
            .ranks
            .iter()
            .rev()
            .take(count)
            .any(|(_, end)| end.is_none())
        {
            assert!(Instant::now() < deadline, "the meeting hangs");
            for (meeting, end) in self.ranks.iter_mut().filter(|(_, end)| end.is_none()) {
                *end = meeting.as_mut().unwrap().step(false).transpose();
                if let Some(Err(error)) = end {
                    meeting.take().unwrap().abandon(error);
                }
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn finish(mut self) -> Vec<Result<Met>> {
        self.run(usize::MAX);
        self.ranks.into_iter().filter_map(|(_, end)| end).collect()
    }
}

fn text<T>(end: &Result<T>) -> String {
    end.as_ref().err().expect("it fails").to_string()
}

#[test]
fn every_rank_learns_all_addresses_and_its_place() {
    for size in [1, 2, 6, 90] {
        let mut job = Job::new(size);
        (0..size).for_each(|rank| job.add(rank, |_| ()));
        let all: Vec<_> = job.finish().into_iter().map(Result::unwrap).collect();
        let address = |met: &Met| SocketAddr::from(([127, 0, 0, 1], met.listener.port));
        for (rank, met) in all.iter().enumerate() {
            assert_eq!(met.addresses, Vec::from_iter(all.iter().map(address)));
            let local_size = (rank % 3..size).step_by(3).count();
            assert_eq!(
                met.place,
                Place {
                    local_rank: rank / 3,
                    local_size,
                    ..all[0].place
                }
            );
        }
    }
}

#[test]
fn a_stranger_is_refused_and_the_job_goes_on() {
    let mut job = Job::new(2);
    job.add(0, |_| ());
    job.add(1, |it| it.secret = Secret::given(b"guess").unwrap());
    job.add(1, |it| it.job = " SLURM_JOB_ID=8".into());
    job.add(1, |it| it.size = 3);
    job.run(3);
    let wait = job.ranks[0].0.as_ref().unwrap().wait();
    assert!(
        wait.obstacle && wait.state.contains("Set ALCOLL_SECRET"),
        "{}",
        wait.state
    );
    job.add(1, |_| ());
    let ends = job.finish();
    assert!(ends[0].is_ok() && ends[4].is_ok());
    assert!(text(&ends[1]).contains("Set ALCOLL_SECRET") && !text(&ends[1]).contains("guess"));
    assert!(text(&ends[2]).contains("another job") && text(&ends[2]).contains("SLURM_JOB_ID=8"));
    assert!(text(&ends[3]).contains("size 3"));
}

#[test]
fn a_rank_that_is_claimed_twice_fails_all_though_it_completes_the_job() {
    let mut job = Job::new(2);
    [0, 1, 1].into_iter().for_each(|rank| job.add(rank, |_| ()));
    for end in job.finish() {
        assert!(text(&end).contains("two processes claim to be rank 1"));
    }
}

#[test]
fn all_hear_of_settings_that_differ() {
    let mut job = Job::new(3);
    (0..3).for_each(|rank| job.add(rank, |it| it.settings = (rank == 2).into()));
    for end in job.finish() {
        assert!(text(&end).contains("ranks 0 and 2 differ"));
    }
}

#[test]
fn more_silent_clients_than_there_is_room_for_keep_no_rank_out() {
    let mut job = Job::new(2);
    let connect = |_| std::net::TcpStream::connect(("127.0.0.1", job.address.port)).unwrap();
    let silent: Vec<_> = (0..door::STRANGERS + 50).map(connect).collect();
    (0..2).for_each(|rank| job.add(rank, |_| ()));
    assert!(job.finish().iter().all(Result::is_ok));
    drop(silent);
}

#[test]
fn addresses_are_read_as_users_write_them() {
    for (text, shown, is_loopback) in [
        (" node-1.a_b:29500\n", "node-1.a_b:29500", false),
        ("[2001:db8::1]:1", "[2001:db8::1]:1", false),
        ("[fe80::1%eth0]:1", "[fe80::1%eth0]:1", false),
        ("0.0.0.0:1", "0.0.0.0:1", false),
        ("LocalHost.:1", "LocalHost.:1", true),
        ("127.0.1.1:1", "127.0.1.1:1", true),
        ("[::1]:65535", "[::1]:65535", true),
    ] {
        let address = Address::parse(text).unwrap();
        assert_eq!(
            (&*address.to_string(), address.loopback().is_some()),
            (shown, is_loopback)
        );
    }
    for text in [
        "",
        "a",
        "a:",
        ":1",
        "a:0",
        "a:65536",
        "::1:5",
        "[::1]",
        "a b:1",
        "tcp://a:1",
    ] {
        assert_eq!(Address::parse(text), None, "{text}");
    }
}

#[test]
fn bad_ports_are_named() {
    for bad in ["0-5", "9-8", "1-65536", "a", "-", "1-2-3", "1,2"] {
        assert!(text(&Ports::parse(bad)).contains(bad));
    }
    assert_eq!(Ports::parse(" 7 - 7 ").unwrap().derive(u64::MAX), 7);
}

struct Home(PathBuf);

impl Home {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("alcoll-home-{:x}", alcoll_core::random()));
        fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn ranks_that_make_the_secret_at_once_get_the_same() {
    let (home, barrier) = (Home::new(), std::sync::Barrier::new(16));
    let make = || {
        (
            barrier.wait(),
            Secret::from_folder(&home.0).unwrap().label(),
        )
            .1
    };
    let labels = std::thread::scope(|scope| {
        [(); 16]
            .map(|()| scope.spawn(make))
            .map(|thread| thread.join().unwrap())
    });
    let files: Vec<_> = fs::read_dir(&home.0)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    assert_eq!(files, [home.0.join(".alcoll-secret")]);
    assert_eq!(
        fs::metadata(&files[0]).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let copied = Secret::given(&fs::read(&files[0]).unwrap()).unwrap();
    assert_eq!(labels, [copied.label(); 16]);
    assert_ne!(
        Secret::from_folder(&Home::new().0).unwrap().label(),
        labels[0]
    );
}

#[test]
fn a_file_that_keeps_no_secret_is_refused() {
    let home = Home::new();
    let path = home.0.join(".alcoll-secret");
    let long = "x".repeat(5000);
    for (content, mode, reason) in [
        ("hush", 0o640, "other users"),
        ("\n", 0o600, "empty"),
        (&long, 0o600, "4096"),
    ] {
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        let text = text(&Secret::from_folder(&home.0));
        assert!(text.contains(reason) && text.contains("ALCOLL_SECRET") && !text.contains("hush"));
    }
    assert!(text(&Secret::from_folder(&home.0.join("missing"))).contains("No such file"));
}
