//! Where a job's secret comes from.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use alcoll_core::{Error, Result, bail, random};

use crate::handshake::{Key, nonce};

const FILE: &str = ".alcoll-secret";
const LONGEST_FILE: u64 = 4096;
/// A file of up to this age was made by this start-up, and nobody has had time to copy it.
const NEW: Duration = Duration::from_secs(60);
/// The magic numbers of ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs.
const LOCAL_FILE_SYSTEMS: [u32; 7] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x0102_1994,
    0x794c_7630,
];

pub const REMEDY: &str = "Set ALCOLL_SECRET to the same random text on every host.";

enum Source {
    Variable,
    Store,
    File {
        path: PathBuf,
        is_confined: bool,
    },
    /// With the reason.
    Missing(String),
}

/// What admits a process to a job. It cannot be printed.
pub struct Secret {
    bytes: Vec<u8>,
    source: Source,
}

impl Secret {
    /// `ALCOLL_SECRET`, if that is set.
    pub fn from_environment() -> Option<Self> {
        Self::given(std::env::var_os("ALCOLL_SECRET")?.as_bytes())
    }

    /// One that the user or a launcher has chosen, unless it is blank.
    pub fn given(bytes: &[u8]) -> Option<Self> {
        let (bytes, source) = (bytes.trim_ascii().to_vec(), Source::Variable);
        (!bytes.is_empty()).then_some(Self { bytes, source })
    }

    /// Text for a new secret.
    pub fn draw() -> Result<String> {
        match nonce() {
            Ok(bytes) => Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect()),
            Err(error) => bail!(Backend, "the system gives no random numbers: {error}"),
        }
    }

    /// One that rank 0 has put in torch's store.
    pub fn from_store(text: &str) -> Self {
        let (bytes, source) = (text.into(), Source::Store);
        Self { bytes, source }
    }

    /// The one in the user's home, which is made if it is not there.
    pub fn from_home() -> Result<Self> {
        match std::env::home_dir().filter(|home| home.is_absolute()) {
            Some(home) => Self::from_folder(&home),
            None => bail!(
                Backend,
                "this user has no home to keep the job's secret in. {REMEDY}"
            ),
        }
    }

    pub(super) fn from_folder(home: &Path) -> Result<Self> {
        let path = home.join(FILE);
        // A FIFO of that name must not block.
        let open = || (OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK)).open(&path);
        let text = Self::draw()?;
        let file = open().or_else(|error| match error.kind() {
            // Whether or not that fails, another rank may have made it.
            ErrorKind::NotFound => {
                let made = create(&path, &text);
                open().map_err(|error| made.err().unwrap_or(error))
            }
            _ => Err(error),
        });
        match file.and_then(read) {
            Ok((bytes, is_confined)) => {
                let source = Source::File { path, is_confined };
                Ok(Self { bytes, source })
            }
            Err(error) => bail!(
                Backend,
                "cannot keep the job's secret in {}: {error}. {REMEDY}",
                path.display()
            ),
        }
    }

    /// Stands in for one that could not be had. No other process has it, so it admits nobody.
    pub fn missing(reason: &Error) -> Result<Self> {
        let reason = reason
            .message()
            .trim_end_matches(REMEDY)
            .trim_end_matches(['.', ' ']);
        let (bytes, source) = (Self::draw()?.into(), Source::Missing(reason.to_owned()));
        Ok(Self { bytes, source })
    }

    pub(super) fn key(&self, job: &str) -> Key {
        Key::new(&self.bytes, job)
    }

    /// Tells secrets apart in a name that other users can see. It is far too short to give one away.
    pub fn label(&self) -> u32 {
        self.key("label").label()
    }

    /// Whether the user or a launcher has chosen it.
    pub(super) fn is_given(&self) -> bool {
        matches!(self.source, Source::Variable | Source::Store)
    }

    /// Whether no other host can have it.
    pub(super) fn is_confined(&self) -> bool {
        matches!(
            self.source,
            Source::Missing(_)
                | Source::File {
                    is_confined: true,
                    ..
                }
        )
    }

    /// Completes "This rank ...".
    pub(super) fn origin(&self) -> String {
        match &self.source {
            Source::Variable => "has its own from ALCOLL_SECRET".to_owned(),
            Source::Store => "has its own from torch's store".to_owned(),
            Source::File { path, .. } => format!("has its own from {}", path.display()),
            Source::Missing(reason) => format!("has none: {reason}"),
        }
    }
}

/// The file appears whole or not at all, and of many that try at once only one makes it. Unlike a
/// rename, a link replaces nothing, over NFS too.
fn create(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_extension(format!("{:016x}", random()));
    let mut file = (OpenOptions::new().write(true).create_new(true).mode(0o600)).open(&draft)?;
    let made = writeln!(file, "{text}")
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    drop(file);
    let _ = fs::remove_file(&draft);
    made
}

/// With whether it is new and on a file system of this host's own.
fn read(file: File) -> io::Result<(Vec<u8>, bool)> {
    let status = file.metadata()?;
    let refuse = |reason| Err(io::Error::other(reason));
    if !status.is_file() || status.len() > LONGEST_FILE {
        return refuse("it is not a file of at most 4096 bytes");
    } else if status.uid() != rustix::process::geteuid().as_raw() {
        return refuse("it belongs to another user");
    } else if status.mode() & 0o077 != 0 {
        return refuse("other users have access to it, so delete it or chmod it to 600");
    }
    let mut bytes = Vec::new();
    (&file).take(LONGEST_FILE).read_to_end(&mut bytes)?;
    if bytes.trim_ascii().is_empty() {
        return refuse("it is empty, so delete it");
    }
    let is_new = status.modified()?.elapsed().is_ok_and(|age| age < NEW);
    let is_local = rustix::fs::fstatfs(&file)
        .is_ok_and(|system| LOCAL_FILE_SYSTEMS.contains(&(system.f_type as u32)));
    Ok((bytes.trim_ascii().to_vec(), is_new && is_local))
}
