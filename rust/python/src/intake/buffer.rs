//! Memoryviews, which stand for everything with the buffer protocol.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use alcoll_core::{DType, Device, Element, Encoding, Shape, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

/// The tensor that a memoryview shows, and whether it may be written. The caller must hold the
/// memoryview, and nobody else may be able to release it.
pub fn take(memoryview: &Bound<'_, PyAny>) -> PyResult<(Tensor, bool)> {
    let mut view = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: a successful request fills the view, with a format, lengths and strides. The
    // memoryview keeps its own export after we release ours.
    unsafe {
        if ffi::PyObject_GetBuffer(
            memoryview.as_ptr(),
            view.as_mut_ptr(),
            ffi::PyBUF_RECORDS_RO,
        ) != 0
        {
            return Err(PyErr::fetch(memoryview.py()));
        }
        let view = view.assume_init_mut();
        let per_axis = |array: *const isize| {
            if view.ndim > 0 {
                std::slice::from_raw_parts(array, view.ndim as usize)
            } else {
                &[]
            }
        };
        let shape: Shape = per_axis(view.shape)
            .iter()
            .map(|&len| len as usize)
            .collect();
        let format = CStr::from_ptr(view.format).to_string_lossy();
        let taken = element(&format, view.itemsize as usize).map(|(element, swapped)| {
            let mut tensor = Tensor::new(
                view.buf.cast(),
                element,
                &shape,
                Some(per_axis(view.strides)),
                Device::Host,
            );
            tensor.set_encoding(Encoding {
                swapped,
                ..Encoding::default()
            });
            (tensor, view.readonly == 0)
        });
        ffi::PyBuffer_Release(view);
        taken
    }
}

/// The element type of a `struct` format, and whether its bytes are swapped.
fn element(format: &str, size: usize) -> PyResult<(Element, bool)> {
    // Field names stand between colons.
    if format
        .split(':')
        .step_by(2)
        .any(|types| types.contains('O'))
    {
        return Err(PyTypeError::new_err(
            "the buffer holds Python objects. Use broadcast_object or allgather_object.",
        ));
    }
    let family = match format.trim_start_matches(['@', '=', '<', '>', '!']) {
        "?" => return Ok((Element::named("bool", size), false)),
        "b" | "h" | "i" | "l" | "q" | "n" => "int",
        "B" | "H" | "I" | "L" | "Q" | "N" => "uint",
        "e" | "f" | "d" => "float",
        "Zf" | "Zd" | "F" | "D" => "complex",
        _ => "",
    };
    Ok(match DType::from_name(&format!("{family}{}", 8 * size)) {
        Some(dtype) => (Element::Number(dtype), format.starts_with(['>', '!'])),
        None => (Element::named(&format!("buffer({format})"), size), false),
    })
}
