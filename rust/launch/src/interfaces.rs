//! This host's network interfaces.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::{fmt, iter, ptr};

/// An IPv4 network, such as 10.1.0.0/16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// Its first address.
    pub address: Ipv4Addr,
    /// How many leading bits its addresses share.
    pub prefix: u32,
}

impl Subnet {
    pub(crate) fn contains(self, address: Ipv4Addr) -> bool {
        (self.address.to_bits() ^ address.to_bits()).leading_zeros() >= self.prefix
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.address, self.prefix)
    }
}

/// An interface and one of its addresses.
pub(crate) type Interface = (String, IpAddr);

/// The name of the interface that has `address`.
pub fn name_of(address: IpAddr) -> Option<String> {
    let mut all = list().into_iter();
    all.find_map(|(name, own)| (own == address).then_some(name))
}

/// An address of the interface `name`, of IPv4 if it has one. The error lists those that have any.
pub fn address_of(name: &str) -> Result<IpAddr, String> {
    let all = list();
    let own = all
        .iter()
        .filter(|(own, _)| own == name)
        .map(|&(_, address)| address);
    let is_link_local =
        |address: &IpAddr| matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    own.min_by_key(|address| (address.is_ipv6(), is_link_local(address)))
        .ok_or_else(|| {
            let names: BTreeSet<_> = all.iter().map(|(name, _)| name.as_str()).collect();
            Vec::from_iter(names).join(", ")
        })
}

/// This host's interfaces other than loopback that have an IPv4 address.
pub struct Outlets {
    /// Those that container and virtual machine managers make, which lead to no other host and often
    /// have the same address on all.
    pub private: Vec<String>,
    /// The fastest of the rest, and the first of equals.
    pub best: Option<String>,
}

impl Outlets {
    /// As they are now.
    pub fn detect() -> Self {
        let speed = |name: &str| {
            let text = std::fs::read_to_string(format!("/sys/class/net/{name}/speed"));
            text.ok()
                .and_then(|text| text.trim().parse().ok())
                .unwrap_or(0)
        };
        Self::among(list(), speed)
    }

    fn among(all: Vec<Interface>, speed: impl Fn(&str) -> u32) -> Self {
        let outer = all
            .into_iter()
            .filter(|(_, it)| it.is_ipv4() && !it.is_loopback());
        let (mut private, rest): (Vec<_>, Vec<_>) = outer
            .map(|(name, _)| name)
            .partition(|name| is_private(name));
        private.dedup();
        let best = rest.into_iter().min_by_key(|name| Reverse(speed(name)));
        Self { private, best }
    }
}

fn is_private(name: &str) -> bool {
    const PREFIXES: [&str; 9] = [
        "docker",
        "podman",
        "cni",
        "virbr",
        "lxcbr",
        "lxdbr",
        "incusbr",
        "kube-",
        "nodelocaldns",
    ];
    // Docker names a user's network after its id. Other names that start so are often real.
    let is_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_id)
}

/// Empty if they cannot be listed.
pub(crate) fn list() -> Vec<Interface> {
    let mut first = ptr::null_mut();
    // SAFETY: the list is only read until it is freed, and each address has its family's type.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Vec::new();
        }
        let entries = iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| {
            let address = match i32::from(entry.ifa_addr.as_ref()?.sa_family) {
                libc::AF_INET => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::from(address.sin_addr.s_addr.to_ne_bytes())
                }
                libc::AF_INET6 => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => return None,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            Some((name.into_owned(), address))
        });
        let found = found.collect();
        libc::freeifaddrs(first);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridge_for_containers_is_never_the_best_outlet() {
        let names = ["docker0", "br-0123456789ab", "eno1", "br-ex", "ib0"];
        let all = names.map(|name| (name.to_owned(), IpAddr::from([192, 0, 2, 1])));
        let outlets = Outlets::among(all.into(), |name| if name == "eno1" { 1000 } else { 10000 });
        assert_eq!(outlets.private, names[..2]);
        assert_eq!(outlets.best.unwrap(), "br-ex");
    }
}
