//! `AlcollCheck`, which ends a graph's run with the status that it is given.
//!
//! Python in a graph can fail with only a few of TensorFlow's codes. It returns a status instead:
//! no bytes for success, or else the code and then the message. The results pass through the op,
//! since Grappler drops one on which others merely have a control dependence.

use alcoll_core::{ErrorKind, Result};

use super::api::{Api, Handle, Status};
use super::context::Context;
use super::registered;
use crate::guard;

pub fn define(api: &'static Api) -> Result<()> {
    let (name, status) = (c"AlcollCheck".as_ptr(), Status::new(api));
    // SAFETY: all texts end in a NUL, the callbacks are never unloaded, and each builder is used
    // up by its registration.
    unsafe {
        let op = (api.TF_NewOpDefinitionBuilder)(name);
        (api.TF_OpDefinitionBuilderAddAttr)(op, c"T: list(type) >= 1".as_ptr());
        (api.TF_OpDefinitionBuilderAddInput)(op, c"status: uint8".as_ptr());
        (api.TF_OpDefinitionBuilderAddInput)(op, c"tensors: T".as_ptr());
        (api.TF_OpDefinitionBuilderAddOutput)(op, c"passed: T".as_ptr());
        let unknown = api.TF_ShapeInferenceContextSetUnknownShape;
        (api.TF_OpDefinitionBuilderSetShapeInferenceFunction)(op, unknown);
        (api.TF_RegisterOpDefinition)(op, status.raw);
        status.check(ErrorKind::Backend)?;
        let builder = (api.TF_NewKernelBuilder)(name, c"CPU".as_ptr(), create, compute, delete);
        (api.TF_RegisterKernelBuilder)(name, builder, status.raw);
    }
    status.check(ErrorKind::Backend)
}

fn run(context: &mut Context) -> Result<()> {
    let input = context.input(0)?;
    let length: usize = input.shape().iter().product();
    if length == 0 {
        return (0..context.counts().1).try_for_each(|at| context.pass_on(at + 1, at));
    }
    // SAFETY: the op takes only uint8, and the context holds this dense tensor.
    let bytes = unsafe { std::slice::from_raw_parts(input.data(), length) };
    let text = String::from_utf8_lossy(&bytes[1..]);
    // Code 0 would mean success, with no output.
    let code = bytes[0].max(1).into();
    context.end_with(&Status::with_code(registered(), code, &text));
    Ok(())
}

extern "C" fn create(_construction: Handle) -> Handle {
    std::ptr::null_mut()
}

unsafe extern "C" fn compute(_kernel: Handle, context: Handle) {
    // SAFETY: TensorFlow passes the live context of a CPU kernel.
    let mut context = unsafe { Context::new(registered(), context) };
    if let Err(text) = guard(|| run(&mut context)) {
        context.fail(&text);
    }
}

extern "C" fn delete(_kernel: Handle) {}
