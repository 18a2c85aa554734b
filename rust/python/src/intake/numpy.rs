//! NumPy arrays, read through the parts of the C ABI that NumPy 1 and 2 share. The buffer protocol
//! would cost more than a small collective, and cannot carry bfloat16 or datetimes.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use alcoll_core::{DType, Device, Element, Encoding, Tensor, Tensors, spare};
use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

use super::numpy_memory::{Recycler, SetHandler};
use super::{Origin, imported, read_only};

const C_CONTIGUOUS: c_int = 0x1;
const WRITEABLE: c_int = 0x400;

// Places in the table of `_ARRAY_API`.
const GET_ABI_VERSION: usize = 0;
const ARRAY_TYPE: usize = 2;
const NEW_FROM_DESCR: usize = 94;
const GET_API_VERSION: usize = 211;
// These two are there from NumPy 1.22.
const HAS_HANDLERS: c_uint = 0xf;
const SET_HANDLER: usize = 304;
const DEFAULT_HANDLER: usize = 306;

/// The start of `PyArrayObject`.
#[repr(C)]
struct Array {
    head: PyObject,
    data: *mut u8,
    axes: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut PyObject,
    descr: *mut PyObject,
    flags: c_int,
}

impl Array {
    #[inline(always)]
    fn shape(&self) -> &[usize] {
        match self.axes {
            0 => &[],
            // SAFETY: an array has that many lengths.
            axes => unsafe { std::slice::from_raw_parts(self.shape, axes as usize) },
        }
    }
}

/// The start of `PyArray_Descr`.
#[repr(C)]
struct Descr {
    head: PyObject,
    scalar_type: *mut PyTypeObject,
    kind: u8,
    letter: u8,
    byte_order: u8,
    flags: u8,
    number: c_int,
}

type NewFromDescr = unsafe extern "C" fn(
    *mut PyTypeObject,
    *mut PyObject,
    c_int,
    *const usize,
    *const isize,
    *mut c_void,
    c_int,
    *mut PyObject,
) -> *mut PyObject;

pub struct Api {
    ndarray: Py<PyType>,
    new_from_descr: NewFromDescr,
    recycler: Option<Recycler>,
    /// The type number that ml_dtypes got for bfloat16, once seen.
    bfloat16: AtomicI32,
}

static API: PyOnceLock<Api> = PyOnceLock::new();

/// The API, if NumPy has been discovered and `object` is one of its arrays.
#[inline]
pub fn known<'py>(object: &Bound<'py, PyAny>) -> Option<&'py Api> {
    // SAFETY: both are live objects, and the second is a type.
    API.get(object.py()).filter(
        |api| unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), api.ndarray.as_ptr().cast()) } != 0,
    )
}

/// Tells whether NumPy has been imported since the last look.
pub fn discover(py: Python<'_>) -> PyResult<bool> {
    if API.get(py).is_some() {
        return Ok(false);
    }
    let table = |name| imported(py, name)?.getattr("_ARRAY_API").ok();
    let Some(capsule) =
        table("numpy._core._multiarray_umath").or_else(|| table("numpy.core._multiarray_umath"))
    else {
        return Ok(false);
    };
    let table = capsule
        .cast::<PyCapsule>()?
        .pointer_checked(None)?
        .cast::<*mut c_void>();
    // SAFETY: entry 0 is the same in every ABI, and the others are as declared in ABI 1 and 2.
    let api = unsafe {
        let version = |place| {
            let get = table.add(place).read();
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_uint>(get)()
        };
        let abi = version(GET_ABI_VERSION) >> 24;
        if !(1..=2).contains(&abi) {
            return Err(PyImportError::new_err(format!(
                "this NumPy has ABI {abi}, and alcoll knows 1 and 2. Upgrade alcoll."
            )));
        }
        let recycler = (version(GET_API_VERSION) >= HAS_HANDLERS).then(|| {
            let set = std::mem::transmute::<*mut c_void, SetHandler>(table.add(SET_HANDLER).read());
            let default = *table.add(DEFAULT_HANDLER).read().cast::<*mut PyObject>();
            Recycler::new(py, set, Bound::from_borrowed_ptr(py, default).unbind())
        });
        Api {
            recycler: recycler.transpose()?,
            ndarray: Bound::from_borrowed_ptr(py, table.add(ARRAY_TYPE).read().cast())
                .cast_into::<PyType>()?
                .unbind(),
            new_from_descr: std::mem::transmute::<*mut c_void, NewFromDescr>(
                table.add(NEW_FROM_DESCR).read(),
            ),
            bfloat16: AtomicI32::new(c_int::MIN),
        }
    };
    let _ = API.set(py, api);
    Ok(true)
}

/// The dtype of `object`, if that is [`known`].
#[inline]
pub fn dtype<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    known(object)?;
    // SAFETY: the object is an array, which holds a reference to its dtype.
    Some(unsafe { Bound::from_borrowed_ptr(object.py(), (*object.as_ptr().cast::<Array>()).descr) })
}

/// `dtype` must be a NumPy dtype.
#[inline]
fn descr<'a>(dtype: &'a Bound<'_, PyAny>) -> &'a Descr {
    // SAFETY: the callers take it from an array or from `numpy.dtype`.
    unsafe { &*dtype.as_ptr().cast() }
}

#[inline]
pub fn is_swapped(dtype: &Bound<'_, PyAny>) -> bool {
    descr(dtype).byte_order == b'>'
}

pub fn empty<'py>(
    dtype: &Bound<'py, PyAny>,
    shape: &[usize],
    bytes: usize,
) -> PyResult<(Bound<'py, PyAny>, Tensor)> {
    let py = dtype.py();
    discover(py)?;
    let api = API.get(py).expect("a dtype exists, so NumPy is imported");
    let null = std::ptr::null_mut();
    // SAFETY: the call takes over a reference to the dtype, and gives a new one to an array.
    let make = || unsafe {
        let class = api.ndarray.as_ptr().cast();
        let array = (api.new_from_descr)(
            class,
            dtype.clone().into_ptr(),
            shape.len() as c_int,
            shape.as_ptr(),
            std::ptr::null(),
            null,
            0,
            null.cast(),
        );
        Bound::from_owned_ptr_or_err(py, array)
    };
    let array = match &api.recycler {
        Some(recycler) if bytes >= spare::SMALLEST => recycler.during(py, make),
        _ => make(),
    }?;
    let (tensor, _) = api.take(&array, true)?;
    Ok((array, tensor))
}

impl Api {
    /// Makes `object` the only one of `tensors`, if it is a plain `ndarray` of numbers that a backend
    /// can use as it is. It must be [`known`].
    #[inline(always)]
    pub fn put_plain(
        &self,
        object: &Bound<'_, PyAny>,
        writes: bool,
        tensors: &mut Tensors,
    ) -> Option<()> {
        let wanted = C_CONTIGUOUS | if writes { WRITEABLE } else { 0 };
        // SAFETY: as in `take`.
        unsafe {
            let array = &*object.as_ptr().cast::<Array>();
            let descr = &*array.descr.cast::<Descr>();
            let is_plain = object.get_type_ptr() == self.ndarray.as_ptr().cast()
                && array.flags & wanted == wanted
                && descr.byte_order != b'>';
            let dtype = self.number(descr).filter(|_| is_plain)?;
            Tensor::put_dense(tensors, array.data, dtype, array.shape());
            Some(())
        }
    }

    /// `object` must be [`known`].
    #[inline(always)]
    pub fn take(&self, object: &Bound<'_, PyAny>, writes: bool) -> PyResult<(Tensor, Origin)> {
        if object.get_type_ptr() != self.ndarray.as_ptr().cast() {
            refuse_masked(object)?;
        }
        let array = object.as_ptr().cast::<Array>();
        // SAFETY: the object is an array, which holds a reference to its dtype.
        let dtype = unsafe { Bound::from_borrowed_ptr(object.py(), (*array).descr) };
        let element = self.element(&dtype)?;
        // SAFETY: an array has that many lengths and strides, and no Python code runs while they
        // are read. Its memory lasts as long as the object, which the caller holds.
        let (mut tensor, flags) = unsafe {
            let Array {
                data,
                axes,
                strides,
                flags,
                ..
            } = *array;
            let shape = (*array).shape();
            let strides = (flags & C_CONTIGUOUS == 0 && axes > 0)
                .then(|| std::slice::from_raw_parts(strides, axes as usize));
            (
                Tensor::new(data, element, shape, strides, Device::Host),
                flags,
            )
        };
        if writes && flags & WRITEABLE == 0 {
            return Err(read_only());
        }
        if is_swapped(&dtype) && tensor.element().dtype().is_some() {
            tensor.set_encoding(Encoding {
                swapped: true,
                ..Encoding::default()
            });
        }
        Ok((tensor, Origin::NumPy(dtype.unbind())))
    }

    #[inline(always)]
    fn element(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Element> {
        match self.number(descr(dtype)) {
            Some(dtype) => Ok(Element::Number(dtype)),
            None => self.other_element(dtype),
        }
    }

    #[inline(always)]
    fn number(&self, descr: &Descr) -> Option<DType> {
        Some(match descr.number {
            0 => DType::Bool,
            1 => DType::Int8,
            2 => DType::UInt8,
            3 => DType::Int16,
            4 => DType::UInt16,
            5 => DType::Int32,
            6 => DType::UInt32,
            7 | 9 => DType::Int64,
            8 | 10 => DType::UInt64,
            11 => DType::Float32,
            12 => DType::Float64,
            14 => DType::Complex64,
            15 => DType::Complex128,
            23 => DType::Float16,
            number if number == self.bfloat16.load(Relaxed) => DType::BFloat16,
            _ => return None,
        })
    }

    #[cold]
    fn other_element(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Element> {
        if dtype.getattr("hasobject")?.is_truthy()? {
            return Err(PyTypeError::new_err(format!(
                "dtype {dtype} holds pointers, which mean nothing to another process. Use broadcast_object or allgather_object."
            )));
        }
        let size = dtype.getattr("itemsize")?.extract()?;
        if dtype.getattr("name")?.eq("bfloat16")? && size == 2 {
            // Dtypes of the newer kind all have the number -1.
            if descr(dtype).number >= 0 {
                self.bfloat16.store(descr(dtype).number, Relaxed);
            }
            return Ok(Element::Number(DType::BFloat16));
        }
        Ok(Element::named(dtype.str()?.to_str()?, size))
    }
}

#[cold]
fn refuse_masked(array: &Bound<'_, PyAny>) -> PyResult<()> {
    match imported(array.py(), "numpy.ma") {
        Some(module) if array.is_instance(&module.getattr("MaskedArray")?)? => {
            Err(PyTypeError::new_err(
                "a masked array would lose its mask. Pass x.filled(value), or x.data and x.mask.",
            ))
        }
        _ => Ok(()),
    }
}
