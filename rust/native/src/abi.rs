//! The Rust side of `include/alcoll_plugin.h`, which documents every item.
#![allow(missing_docs)]

use std::ffi::{c_char, c_void};

pub type Status = i32;
pub type Handle = usize;

/// Declares constants, and lists them for the test against the header.
macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: i32 = $value;)*
        pub const CONSTANTS: &[(&str, i32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    ABI_VERSION = 1,
    OK = 0, PENDING = 1, FAILED = 2, NO_DRIVER = 3, STUB_DRIVER = 4, OLD_DRIVER = 5,
    BYTE = 0, INT32 = 1, INT64 = 2, FLOAT32 = 3, FLOAT64 = 4,
    SUM = 0, PROD = 1, MIN = 2, MAX = 3, BAND = 4, BOR = 5, BXOR = 6,
    THREADS_MAIN = 0, THREADS_SERIALIZED = 1, THREADS_ANY = 2,
    ALLREDUCE = 0, REDUCE = 1, REDUCE_SCATTER = 2, BROADCAST = 3, ALLGATHER = 4,
    SEND = 5, RECEIVE = 6, ANY_RANK = -1,
}

/// A C struct's name and size, and each field's name, offset and Rust type.
pub type StructLayout = (
    &'static str,
    usize,
    &'static [(&'static str, usize, &'static str)],
);

/// Declares structs, and lists their layouts for the test against the header.
macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident as $c:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*
        pub const LAYOUTS: &[StructLayout] = &[$((
            $c,
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), stringify!($type))),*],
        )),*];
    };
}

pub type Combine = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut i32, *mut c_void);

structs! {
    Versions as "alcoll_versions" {
        built: i32,
        running: i32,
        driver: i32,
        text: [c_char; 244],
    }
    Device as "alcoll_device" {
        memory_bytes: u64,
        name: [c_char; 256],
        pci_bus_id: [c_char; 32],
    }
    #[derive(Default)]
    Reduction as "alcoll_reduction" {
        r#type: Handle,
        op: Handle,
    }
    #[derive(Default)]
    Runtime as "alcoll_runtime" {
        started: i32,
        stopped: i32,
        threads: i32,
        on_main_thread: i32,
    }
    #[derive(Default)]
    Ranks as "alcoll_ranks" {
        rank: i32,
        size: i32,
    }
    #[derive(Default)]
    Transfer as "alcoll_transfer" {
        kind: i32,
        peer: i32,
        tag: i32,
        count: i32,
        input: *const c_void,
        output: *mut c_void,
        counts: *const i32,
        reduction: Reduction,
        stream: Handle,
    }
    Table as "alcoll_plugin" {
        abi_version: u32,
        last_error: Option<unsafe extern "C" fn() -> *const c_char>,
        versions: Option<unsafe extern "C" fn(*mut Versions) -> Status>,
        device_count: Option<unsafe extern "C" fn(*mut i32) -> Status>,
        device: Option<unsafe extern "C" fn(i32, *mut Device) -> Status>,
        stream_create: Option<unsafe extern "C" fn(i32, *mut Handle) -> Status>,
        stream_destroy: Option<unsafe extern "C" fn(Handle) -> Status>,
        stream_wait: Option<unsafe extern "C" fn(Handle, Handle) -> Status>,
        event_record: Option<unsafe extern "C" fn(i32, Handle, *mut Handle) -> Status>,
        event_query: Option<unsafe extern "C" fn(Handle) -> Status>,
        event_destroy: Option<unsafe extern "C" fn(Handle) -> Status>,
        runtime: Option<unsafe extern "C" fn(*mut Runtime) -> Status>,
        start: Option<unsafe extern "C" fn() -> Status>,
        stop: Option<unsafe extern "C" fn() -> Status>,
        abort: Option<unsafe extern "C" fn(i32) -> Status>,
        group_adopt: Option<unsafe extern "C" fn(*const i32, *mut Handle) -> Status>,
        group_select: Option<unsafe extern "C" fn(Handle, *const i32, i32, *mut Handle) -> Status>,
        group_local: Option<unsafe extern "C" fn(Handle, *mut Handle) -> Status>,
        group_ranks: Option<unsafe extern "C" fn(Handle, *mut Ranks) -> Status>,
        group_free: Option<unsafe extern "C" fn(Handle) -> Status>,
        reduction_builtin: Option<unsafe extern "C" fn(i32, i32, *mut Reduction) -> Status>,
        reduction_custom: Option<unsafe extern "C" fn(i32, Combine, i32, *mut Reduction) -> Status>,
        begin: Option<unsafe extern "C" fn(Handle, *const Transfer, *mut Handle) -> Status>,
        test: Option<unsafe extern "C" fn(*mut Handle, *mut i32) -> Status>,
        cancel: Option<unsafe extern "C" fn(Handle) -> Status>,
    }
}
