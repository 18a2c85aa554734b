//! Vendor libraries, each behind a small plugin that is loaded on first use. This crate links none
//! of them.

#[doc(hidden)]
pub mod abi;
mod catalog;
pub mod dynamic;
mod installer;
mod oneapi_remedies;
pub mod oneccl;
mod plugin;
mod remedies;
mod state;
pub mod vendor_comm;

pub use catalog::{Catalog, Family};
pub use installer::{Installer, Python};
pub use plugin::{Device, Plugin, Versions};
