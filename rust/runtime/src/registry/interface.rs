//! Tells the libraries which network interface leads to the other hosts.

use std::env::{home_dir, var_os};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use alcoll_core::{Level, Result, log};
use alcoll_launch::interfaces::{self, Outlets};

use crate::frontend::Frontend;

fn is_unset(name: &str) -> bool {
    var_os(name).is_none_or(|value| value.is_empty())
}

pub fn set_default(frontend: &dyn Frontend, name: &str, value: &str) -> Result<()> {
    match is_unset(name) {
        true => frontend.set_variable(name, Some(value)),
        false => Ok(()),
    }
}

fn tell_oneccl_and_libfabric(frontend: &dyn Frontend, interface: &str) -> Result<()> {
    set_default(frontend, "CCL_KVS_IFACE", interface)?;
    set_default(frontend, "FI_TCP_IFACE", interface)
}

/// `own` is this host's address on a connection that has worked. Left to themselves, the libraries
/// may take a bridge that every host has for itself.
pub fn pass_on(frontend: &dyn Frontend, rank: usize, own: IpAddr) -> Result<()> {
    let Some(name) = interfaces::name_of(own).filter(|_| !own.is_loopback()) else {
        return Ok(());
    };
    log(Level::Info, || {
        format!("rank {rank} reaches other hosts from {own} on {name}")
    });
    tell_oneccl_and_libfabric(frontend, &name)?;
    set_default(frontend, "NCCL_SOCKET_IFNAME", &format!("={name}"))
}

/// Before MPI starts, no connection of alcoll's can show the way. So this only keeps the libraries
/// off such bridges, and changes nothing on a host that has none. NCCL avoids them by itself.
pub fn avoid_bridges(frontend: &dyn Frontend, open_mpi: Option<&Path>) -> Result<()> {
    let Outlets { private, best } = Outlets::detect();
    let Some(best) = best.filter(|_| !private.is_empty()) else {
        return Ok(());
    };
    let private = private.join(",");
    log(Level::Info, || {
        format!("libraries are told to avoid {private}")
    });
    tell_oneccl_and_libfabric(frontend, &best)?;
    // Open MPI refuses to have both lists.
    if open_mpi.is_some_and(|it| is_unset("OMPI_MCA_btl_tcp_if_include") && !is_configured(it)) {
        // The first two are its default.
        let list = format!("127.0.0.1/8,sppp,{private}");
        set_default(frontend, "OMPI_MCA_btl_tcp_if_exclude", &list)?;
    }
    Ok(())
}

/// Whether a file of the user's or the site's chooses interfaces for this library of Open MPI.
fn is_configured(library: &Path) -> bool {
    let beside = library.ancestors().skip(2).take(2).map(|it| it.join("etc"));
    let site = (beside.chain(var_os("OPAL_SYSCONFDIR").map(PathBuf::from)))
        .chain([
            "/etc/openmpi".into(),
            format!("/etc/openmpi-{}", std::env::consts::ARCH).into(),
        ])
        .map(|folder| folder.join("openmpi-mca-params.conf"));
    let own = home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let chooses = |text: String| {
        text.lines()
            .any(|it| it.trim_start().starts_with("btl_tcp_if_"))
    };
    site.chain(own)
        .any(|file| std::fs::read_to_string(file).is_ok_and(chooses))
}
