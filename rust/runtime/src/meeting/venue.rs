//! Where rank 0 waits for other hosts, and with which secret.

use alcoll_core::{Result, bail, mix_text};
use alcoll_launch::{Identity, Launcher, SECRET_VARIABLE, first_slurm_node, job_identifiers};
use alcoll_tcp::{Address, Listener, Ports, Secret};

use super::Search;

pub struct Venue {
    /// With a store, the port is yet to be chosen, and only rank 0's host counts.
    pub address: Address,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Argument,
    Variables(Launcher),
    /// torch's store has `MASTER_PORT`, and carries rank 0's own.
    Store,
}

pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn host(name: &str, port: u16) -> Result<Address> {
    match Address::new(name, port) {
        Some(address) => Ok(address),
        None => bail!(
            Backend,
            "MASTER_ADDR is {name:?}. Set it to the name or IP address of rank 0's host, with no port."
        ),
    }
}

impl Venue {
    /// The inner error says why there is none, for a job that may do without.
    pub fn find(
        search: &Search<'_>,
        ports: &Ports,
        is_optional: bool,
    ) -> Result<Result<Self, String>> {
        let identity = search.identity;
        // Only backend tcp brings such a job here.
        let is_one_host = identity.is_placed() && identity.local_size == identity.size;
        let only_here = is_one_host.then(|| "127.0.0.1".to_owned());
        let (address, source) = if let Some(address) = search.address {
            (Ok(address.clone()), Source::Argument)
        } else if let Some(name) = search.frontend.store_host(identity)? {
            (host(&only_here.unwrap_or(name), 0), Source::Store)
        } else {
            (
                from_variables(identity, ports, only_here),
                Source::Variables(identity.launcher),
            )
        };
        match address {
            Ok(address) => Ok(Ok(Self { address, source })),
            Err(error) if is_optional => {
                Ok(Err(format!("Only ranks on this host can join: {error}")))
            }
            Err(error) => Err(error),
        }
    }

    /// How the user knows the address.
    pub fn name(&self) -> String {
        match self.source {
            Source::Argument => format!("The address {}", self.address),
            Source::Variables(_) => format!("MASTER_ADDR={}", self.address.host()),
            Source::Store => format!("The address of torch's store, {},", self.address.host()),
        }
    }

    /// What tells the job from others. A store's ranks are one job by that fact.
    pub fn job(&self) -> String {
        match self.source {
            Source::Argument => job_identifiers(Launcher::Init),
            Source::Variables(launcher) => job_identifiers(launcher),
            Source::Store => String::new(),
        }
    }

    /// The whole address and the secret, and rank 0's listener if that had to be opened for them.
    pub fn enter(
        self,
        search: &Search<'_>,
        ports: &Ports,
        is_optional: bool,
    ) -> Result<(Address, Secret, Option<Listener>)> {
        let Identity { rank, .. } = *search.identity;
        let launcher = search.identity.launcher;
        let of_run = variable(SECRET_VARIABLE)
            .filter(|_| matches!(launcher, Launcher::AlcollRun | Launcher::Regroup));
        let given = Secret::from_environment().or_else(|| Secret::given(of_run?.as_bytes()));
        if self.source != Source::Store {
            let secret = match given.map_or_else(Secret::from_home, Ok) {
                Err(reason) if is_optional => Secret::missing(&reason),
                secret => secret,
            };
            return Ok((self.address, secret?, None));
        }
        let listener = (rank == 0)
            .then(|| Listener::beside(&self.address, ports))
            .transpose()?;
        let note = match &listener {
            Some(it) => Some(format!(
                "{} {} {}",
                self.address.host(),
                it.port,
                Secret::draw()?
            )),
            None => None,
        };
        let note =
            search
                .frontend
                .share(search.identity, note.as_deref(), search.settings.timeout)?;
        let read = || {
            let mut words = note.split(' ');
            let address = Address::new(words.next()?, words.next()?.parse().ok()?)?;
            Some((address, Secret::from_store(words.next()?)))
        };
        match read() {
            Some((address, secret)) => Ok((address, given.unwrap_or(secret), listener)),
            None => bail!(
                Backend,
                "torch's store has no address of rank 0. Install the same version of alcoll on every host."
            ),
        }
    }
}

fn from_variables(
    identity: &Identity,
    ports: &Ports,
    only_here: Option<String>,
) -> Result<Address> {
    let is_srun = identity.launcher == Launcher::Srun;
    let port = match variable("MASTER_PORT") {
        Some(text) => match text.parse() {
            Ok(port @ 1..) => port,
            _ => bail!(
                Backend,
                "MASTER_PORT is {text:?}. Set it to a port from 1 to 65535."
            ),
        },
        None if only_here.is_some() => ports.derive(mix_text(0, &identity.job)),
        None => ports.derive(mix_text(
            identity.size as u64,
            &job_identifiers(identity.launcher),
        )),
    };
    let name = only_here.or_else(|| variable("MASTER_ADDR"));
    match name.or_else(|| first_slurm_node().filter(|_| is_srun)) {
        Some(name) => host(&name, port),
        None => bail!(
            Backend,
            "ranks on several hosts need MASTER_ADDR. Set it on every rank to the host of rank 0, and MASTER_PORT to a free port there."
        ),
    }
}
