//! Which way device data takes. Ranks swap their capabilities, and all draw the same conclusion
//! from them.

use std::sync::Once;

use alcoll_core::{
    CallSignature, Device, Endpoint, Level, Result, bail, log, name_ranks, share_notes,
};
use alcoll_plugin::{Plugin, vendor_comm::VendorComm};

use crate::control_message::{receive, send, swap};
use crate::driver::Accelerator;

const BYTES: usize = 512;
const TEXT_START: usize = 16;

/// The backend that the user chose for device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendPreference {
    /// The library where it can serve.
    #[default]
    Auto,
    /// NCCL for CUDA memory, or an error.
    Nccl,
    /// oneCCL for SYCL memory, or an error.
    OneCcl,
    /// Through host memory.
    Transfer,
}

/// What a preference comes to on one kind of device.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LibraryUse {
    Allowed,
    Required,
    Refused,
}

impl BackendPreference {
    fn on(self, device: Device) -> LibraryUse {
        match (self, device) {
            (Self::Transfer, _) => LibraryUse::Refused,
            (Self::Nccl, Device::Cuda(_)) | (Self::OneCcl, Device::Sycl(_)) => LibraryUse::Required,
            _ => LibraryUse::Allowed,
        }
    }
}

pub enum Route {
    /// One rank, which only copies.
    Alone,
    Library(VendorComm),
    Transfer,
}

impl Route {
    pub fn vendor(&self) -> Option<&VendorComm> {
        match self {
            Self::Library(vendor) => Some(vendor),
            _ => None,
        }
    }
}

/// What a rank says about itself: its use of the library, its library's version or 0, its device's
/// place, and the library's name or why it is missing.
pub struct Capabilities {
    bytes: [u8; BYTES],
    library: Option<&'static Plugin>,
    /// In full: a remedy's command is too long for `bytes`, and suits only this host.
    text: String,
    /// The process warns of a fallback to host-transfer only once.
    warned: &'static Once,
}

struct Decoded<'a> {
    rank: usize,
    usage: u8,
    version: &'a [u8],
    place: &'a [u8],
    text: String,
}

fn decode((rank, caps): (usize, &[u8])) -> Decoded<'_> {
    let text = String::from_utf8_lossy(&caps[TEXT_START..]);
    Decoded {
        rank,
        usage: caps[0],
        version: &caps[4..8],
        place: &caps[8..TEXT_START],
        text: text.trim_end_matches('\0').to_owned(),
    }
}

impl Capabilities {
    /// Loads the library, unless the preference rules it out.
    pub fn new(
        accelerator: &Accelerator,
        preference: BackendPreference,
        warned: &'static Once,
    ) -> Self {
        let load = || {
            accelerator
                .library()
                .and_then(|it| Ok((it, it.versions()?)))
        };
        let found = (preference != BackendPreference::Transfer).then(load);
        let (library, version, text) = match found {
            Some(Ok((library, versions))) => (Some(library), versions.running, versions.text),
            Some(Err(error)) => (None, 0, error.to_string()),
            None => (None, 0, String::new()),
        };
        let mut bytes = [0; BYTES];
        bytes[0] = preference.on(accelerator.device) as u8;
        bytes[4..8].copy_from_slice(&version.to_le_bytes());
        bytes[8..TEXT_START].copy_from_slice(&accelerator.place.to_le_bytes());
        let cause = text
            .split_once(":\n")
            .and_then(|(it, _)| it.rsplit_once(". "));
        let sent = cause.map_or(text.clone(), |(it, _)| {
            format!("{it}. Run alcoll doctor there.")
        });
        let len = sent.len().min(BYTES - TEXT_START);
        bytes[TEXT_START..][..len].copy_from_slice(&sent.as_bytes()[..len]);
        Self {
            bytes,
            library,
            text,
            warned,
        }
    }

    /// The library, if these ranks are to use it. They come in ascending order.
    fn choose(&self, at: Endpoint<'_>, all: &[Decoded<'_>]) -> Result<Option<&'static Plugin>> {
        let those = |is: &dyn Fn(&Decoded<'_>) -> bool| -> Vec<usize> {
            all.iter().filter(|it| is(it)).map(|it| it.rank).collect()
        };
        let [insist, decline] = [LibraryUse::Required, LibraryUse::Refused]
            .map(|usage| those(&|caps| caps.usage == usage as u8));
        if !decline.is_empty() && !insist.is_empty() {
            bail!(
                Backend,
                "{} chose backend host-transfer, and {} did not. Give every rank the same ALCOLL_BACKEND.",
                name_ranks(&decline),
                name_ranks(&insist)
            );
        } else if !decline.is_empty() {
            return Ok(None);
        }

        let mut places: Vec<_> = all.iter().map(|it| it.place).collect();
        places.sort_unstable();
        let obstacle = if let Some(it) = all.iter().find(|it| it.version == [0; 4]) {
            let text = if it.rank == at.rank {
                &self.text
            } else {
                &it.text
            };
            let text = format!("on rank {}, {text}", it.rank);
            if !insist.is_empty() {
                bail!(Backend, "{text}");
            }
            Some(text)
        } else {
            // The library has ways to allow this, which a user who insists may have taken.
            let shared = places
                .windows(2)
                .find(|pair| insist.is_empty() && pair[0] == pair[1]);
            shared.map(|pair| {
                let ranks = name_ranks(&those(&|caps| caps.place == pair[0]));
                format!("{ranks} share a GPU. Give each rank its own, for example by local_rank().")
            })
        };
        if let Some(obstacle) = obstacle {
            if at.rank == 0 {
                let text = format!(
                    "device tensors use backend host-transfer (ALCOLL_BACKEND=host-transfer chooses it in silence), because {obstacle}"
                );
                self.warned.call_once(|| log(Level::Warn, || text));
            }
            return Ok(None);
        }
        if all.iter().any(|it| it.version != all[0].version) {
            let mut texts: Vec<_> = all.iter().map(|it| &it.text).collect();
            texts.sort_unstable();
            texts.dedup();
            let row = |text: &&String| {
                let ranks = name_ranks(&those(&|it| it.text == **text));
                format!("  {ranks}: {text}\n")
            };
            bail!(
                Backend,
                "ranks have different versions of a library that needs one\n{}Install the same on all, and import \
                 frameworks that bring their own on every rank; or set ALCOLL_BACKEND=host-transfer.",
                texts.iter().map(row).collect::<String>()
            );
        }
        Ok(self.library)
    }

    /// Chooses for a communicator's collectives. This also compares the call.
    pub async fn agree(&self, at: Endpoint<'_>, signature: &CallSignature<'_>) -> Result<Route> {
        let all = share_notes(at.backend, signature, &self.bytes).await?;
        let all = Vec::from_iter(all.iter().map(Vec::as_slice).enumerate().map(decode));
        let library = self.choose(at, &all)?;
        let route = match library {
            None => Route::Transfer,
            Some(library) => {
                let token = (at.rank == 0).then(|| VendorComm::token(library));
                let token = token.transpose()?.unwrap_or_default();
                let token = &share_notes(at.backend, signature, &token).await?[0];
                Route::Library(VendorComm::invited(library, token, at.rank, at.size))
            }
        };
        let name = library.map_or("host-transfer", |library| &library.name);
        let (rank, device) = (at.rank, signature.call().device());
        log(Level::Info, || {
            format!("rank {rank} uses backend {name} for {device}")
        });
        Ok(route)
    }

    /// Chooses for the messages to and from another rank, which does the same.
    pub async fn agree_with(&self, at: Endpoint<'_>, peer: usize) -> Result<Route> {
        let theirs = swap(at, peer, &self.bytes).await?;
        let mut all = [(at.rank, &self.bytes[..]), (peer, &theirs[..])];
        all.sort_unstable();
        match self.choose(at, &all.map(decode))? {
            Some(library) => invite(at, peer, library).await.map(Route::Library),
            None => Ok(Route::Transfer),
        }
    }
}

/// A new vendor communicator with a peer, which does the same. The lower rank is its first.
pub async fn invite(at: Endpoint<'_>, peer: usize, library: &'static Plugin) -> Result<VendorComm> {
    let token = if at.rank < peer {
        let token = VendorComm::token(library)?;
        send(at, peer, &token).await?;
        token
    } else {
        receive(at, peer, VendorComm::TOKEN_BYTES).await?
    };
    let rank = usize::from(at.rank > peer);
    Ok(VendorComm::invited(library, &token, rank, 2))
}
