//! What every backend and front end of alcoll shares. Names no backend and knows no Python.

mod dtype;
pub mod reduce;
pub mod schedule;

pub use dtype::{DType, Op};
