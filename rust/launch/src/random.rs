//! Ids, names and passwords that cannot be guessed.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) fn random_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
