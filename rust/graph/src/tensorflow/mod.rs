//! `AlcollCall`, the one op that stands for every collective in TensorFlow's graphs.
//!
//! Its tensors end in a token, which it passes on, so that calls can be ordered by data dependence.
//! The token also keeps a call from being merged or dropped. The op is not marked stateful, since
//! Grappler would then not inline the branch that holds it.
//!
//! It has only a CPU kernel: the C API gives no CUDA stream, so those tensors go through XLA.

mod api;
mod check;
mod context;
mod kernel;

use std::sync::OnceLock;

use alcoll_core::{ErrorKind, Result};

use api::{Api, Status};

/// A static, since TensorFlow's C ABI passes nothing of ours to a kernel's constructor.
static API: OnceLock<Result<&Api>> = OnceLock::new();

/// Adds the ops to the TensorFlow that this process has loaded. Only the first call counts.
pub fn register() -> Result<()> {
    let define = || define(Box::leak(Box::new(Api::find()?)));
    API.get_or_init(define).clone().map(drop)
}

fn registered() -> &'static Api {
    let api = API.get().and_then(|api| api.as_ref().ok());
    api.expect("the kernel is registered through it")
}

fn define(api: &'static Api) -> Result<&'static Api> {
    let (name, status) = (c"AlcollCall".as_ptr(), Status::new(api));
    let attributes = [
        c"call: string",
        c"T: list(type) >= 1",
        c"R: list(type) >= 1",
        c"N: int >= 0",
    ];
    // SAFETY: all texts end in a NUL, the callbacks are never unloaded, and each builder is used
    // up by its registration.
    unsafe {
        let op = (api.TF_NewOpDefinitionBuilder)(name);
        for attribute in attributes {
            (api.TF_OpDefinitionBuilderAddAttr)(op, attribute.as_ptr());
        }
        (api.TF_OpDefinitionBuilderAddInput)(op, c"tensors: T".as_ptr());
        (api.TF_OpDefinitionBuilderAddInput)(op, c"splits: N * int64".as_ptr());
        (api.TF_OpDefinitionBuilderAddOutput)(op, c"results: R".as_ptr());
        // Python sets the shapes: a shape function of the C API cannot read the call.
        let unknown = api.TF_ShapeInferenceContextSetUnknownShape;
        (api.TF_OpDefinitionBuilderSetShapeInferenceFunction)(op, unknown);
        (api.TF_RegisterOpDefinition)(op, status.raw);
        status.check(ErrorKind::Backend)?;

        let (create, compute, delete) = (kernel::create, kernel::compute, kernel::delete);
        let builder = (api.TF_NewKernelBuilder)(name, c"CPU".as_ptr(), create, compute, delete);
        (api.TF_RegisterKernelBuilder)(name, builder, status.raw);
    }
    status.check(ErrorKind::Backend)?;
    check::define(api).map(|()| api)
}
