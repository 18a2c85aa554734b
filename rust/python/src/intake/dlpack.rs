//! DLPack's structures, and the tensors in its capsules.

use std::ffi::{c_int, c_void};

use alcoll_core::{DType, Device, Element, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use crate::errors::BackendError;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// The names of type codes 7 to 14, as ml_dtypes has them.
const FLOAT8: [&str; 8] = [
    "e3m4",
    "e4m3",
    "e4m3b11fnuz",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0fnu",
];

#[repr(C)]
pub struct DLTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    axes: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DLTensor,
}

pub type ViewFunction = unsafe extern "C" fn(*mut PyObject, *mut DLTensor) -> c_int;

pub type StreamFunction = unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int;

/// DLPack's device type for CUDA.
pub const CUDA: i32 = 2;

/// `DLPackExchangeAPI`.
#[repr(C)]
pub struct ExchangeApi {
    version: [u32; 2],
    older: *const ExchangeApi,
    managed_functions: [*mut c_void; 3],
    /// Describes a tensor without allocating.
    pub view: Option<ViewFunction>,
    pub current_stream: Option<StreamFunction>,
}

/// A type's C exchange API.
pub fn exchange_api(class: &Bound<'_, PyAny>) -> Option<&'static ExchangeApi> {
    let capsule = class
        .getattr("__dlpack_c_exchange_api__")
        .ok()?
        .cast_into::<PyCapsule>()
        .ok()?;
    let mut api = capsule
        .pointer_checked(Some(c"dlpack_exchange_api"))
        .ok()?
        .cast::<ExchangeApi>()
        .as_ptr()
        .cast_const();
    // SAFETY: the tables are static, and start with a version and a link in every version.
    unsafe {
        while !api.is_null() && (*api).version[0] != 1 {
            api = (*api).older;
        }
        api.as_ref()
    }
}

/// The tensor in an unused capsule, which keeps owning it, and whether it may be written.
pub fn take_capsule(capsule: &Bound<'_, PyCapsule>) -> PyResult<(Tensor, bool)> {
    if !capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let tensor = capsule
            .pointer_checked(Some(c"dltensor"))?
            .cast::<DLTensor>();
        // SAFETY: the name says what it holds, and the caller holds the capsule.
        return Ok((unsafe { tensor.as_ref().describe() }?, true));
    }
    // SAFETY: as above; only the version is read before it is known to be 1.
    unsafe {
        let managed = capsule
            .pointer_checked(Some(c"dltensor_versioned"))?
            .cast::<Versioned>()
            .as_ptr();
        match (*managed).version {
            [1, _] => Ok((
                (*managed).tensor.describe()?,
                (*managed).flags & (READ_ONLY | IS_COPIED) == 0,
            )),
            [major, _] => Err(PyTypeError::new_err(format!(
                "the tensor has DLPack version {major}, and alcoll knows 1. Upgrade alcoll."
            ))),
        }
    }
}

#[cold]
pub fn no_memory(tensor: &Tensor) -> PyErr {
    PyTypeError::new_err(format!(
        "{tensor} has no memory: it is a fake tensor, or its storage was freed. Pass a real one."
    ))
}

impl DLTensor {
    /// # Safety
    /// A producer must have filled this in, and its memory must outlast the call that takes it.
    #[inline(always)]
    pub unsafe fn describe(&self) -> PyResult<Tensor> {
        let device = match self.device_type {
            // The CPU, and memory pinned for CUDA or ROCm.
            1 | 3 | 11 => Device::Host,
            CUDA | 13 => Device::Cuda(self.device_id),
            14 => Device::Sycl(self.device_id),
            10 => {
                return Err(BackendError::new_err(
                    "the tensor is in ROCm memory, and AMD GPUs are not supported. Move it to the CPU first.",
                ));
            }
            other => {
                return Err(BackendError::new_err(format!(
                    "the tensor is on a device of DLPack type {other}, which no backend reaches. Move it to the CPU first."
                )));
            }
        };
        let element = self.element()?;
        let per_axis = |array: *const i64| {
            if self.axes > 0 {
                // SAFETY: the array has an entry for each axis.
                unsafe { std::slice::from_raw_parts(array, self.axes as usize) }
            } else {
                &[]
            }
        };
        // SAFETY: lengths are not negative, and both types have 64 bits.
        let shape = unsafe { &*(std::ptr::from_ref(per_axis(self.shape)) as *const [usize]) };
        let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(element.size() as isize);
        let strides: Option<SmallVec<[_; 4]>> = (!self.strides.is_null())
            .then(|| per_axis(self.strides).iter().map(in_bytes).collect());
        // SAFETY: passed on from the caller.
        let tensor = unsafe {
            Tensor::new(
                self.data.wrapping_add(self.byte_offset as usize),
                element,
                shape,
                strides.as_deref(),
                device,
            )
        };
        if self.data.is_null() && tensor.bytes() > 0 {
            return Err(no_memory(&tensor));
        }
        Ok(tensor)
    }

    #[inline(always)]
    fn element(&self) -> PyResult<Element> {
        Ok(Element::Number(match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => DType::Int8,
            (0, 16, 1) => DType::Int16,
            (0, 32, 1) => DType::Int32,
            (0, 64, 1) => DType::Int64,
            (1, 8, 1) => DType::UInt8,
            (1, 16, 1) => DType::UInt16,
            (1, 32, 1) => DType::UInt32,
            (1, 64, 1) => DType::UInt64,
            (2, 16, 1) => DType::Float16,
            (2, 32, 1) => DType::Float32,
            (2, 64, 1) => DType::Float64,
            (4, 16, 1) => DType::BFloat16,
            (5, 64, 1) => DType::Complex64,
            (5, 128, 1) => DType::Complex128,
            (6, 8, 1) => DType::Bool,
            _ => return self.other_element(),
        }))
    }

    #[cold]
    fn other_element(&self) -> PyResult<Element> {
        let Self {
            code, bits, lanes, ..
        } = *self;
        let total = usize::from(bits) * usize::from(lanes);
        let name = match (code, bits, lanes) {
            (7..=14, 8, 1) => format!("float8_{}", FLOAT8[usize::from(code) - 7]),
            (5, _, 1) => format!("complex{bits}"),
            _ => format!("dlpack(code={code}, bits={bits}, lanes={lanes})"),
        };
        if total == 0 || total % 8 != 0 {
            return Err(PyTypeError::new_err(format!(
                "elements of {name} are no whole bytes. View the tensor as uint8."
            )));
        }
        Ok(Element::named(&name, total / 8))
    }
}
