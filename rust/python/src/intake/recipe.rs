//! How a scatter's root tells ranks that passed nothing what types to return.

use alcoll_core::{DType, Recipe, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyString};
use smallvec::smallvec;

use super::adapters;
use super::nesting::{self, Nesting};
use super::results::{Origin, Origins};

// The usual cases take two bytes and no pickle, whose first byte is 0x80.
const NUMPY: u8 = 0;
const TORCH: u8 = 1;
const FOREIGN: u8 = 2;

pub fn dumps<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(DUMPS
        .import(object.py(), "pickle", "dumps")?
        .call1((object, 5))?
        .cast_into()?)
}

pub fn loads<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOADS
        .import(py, "pickle", "loads")?
        .call1((PyBytes::new(py, bytes),))
}

/// The recipe for one NumPy array, if it needs no pickle.
#[inline]
pub fn of_array(input: &Tensor) -> Option<Recipe> {
    brief(NUMPY, input).filter(|_| input.element().dtype() != Some(DType::BFloat16))
}

#[inline]
fn brief(kind: u8, input: &Tensor) -> Option<Recipe> {
    let dtype = input.element().dtype().filter(|_| input.is_dense())?;
    Some(smallvec![kind, dtype as u8])
}

/// Empty if the nesting cannot be pickled, which matters only to a rank that passes nothing.
pub(super) fn write(
    py: Python<'_>,
    nesting: &Nesting,
    origins: &[Origin],
    inputs: &[Tensor],
) -> Recipe {
    let brief = match (nesting, origins) {
        (Nesting::Leaf(_), [Origin::NumPy(_)]) => of_array(&inputs[0]),
        (Nesting::Leaf(_), [Origin::Torch(_)]) => brief(TORCH, &inputs[0]),
        _ => None,
    };
    brief.unwrap_or_else(|| {
        write_in_full(py, nesting, origins)
            .unwrap_or_default()
            .into()
    })
}

fn write_in_full(py: Python<'_>, nesting: &Nesting, origins: &[Origin]) -> PyResult<Vec<u8>> {
    let token = |origin: &Origin| match origin {
        Origin::NumPy(dtype) => Ok((NUMPY, dtype.bind(py).clone())),
        Origin::Torch(tensor) => Ok((TORCH, tensor.bind(py).getattr("dtype")?)),
        Origin::Foreign(maker) => Ok((FOREIGN, maker.bind(py).clone())),
        Origin::Number(_) | Origin::Producer(_) => {
            Err(PyTypeError::new_err("no rows in host memory"))
        }
    };
    let tokens = PyList::new(py, origins.iter().map(token).collect::<PyResult<Vec<_>>>()?)?;
    let skeleton = nesting.build(py, origins.iter().map(|_| Ok(py.None().into_bound(py))))?;
    Ok(dumps((skeleton, tokens).into_pyobject(py)?.as_any())?
        .as_bytes()
        .to_vec())
}

pub(super) fn read(py: Python<'_>, recipe: &[u8]) -> PyResult<(Nesting, Origins)> {
    let origin = |kind: u8, detail: Bound<'_, PyAny>| -> PyResult<Origin> {
        let ask =
            |function| Ok::<_, PyErr>(adapters(py)?.call_method1(function, (&detail,))?.unbind());
        Ok(match kind {
            NUMPY => Origin::NumPy(ask("numpy_dtype")?),
            TORCH => Origin::Torch(ask("torch_model")?),
            _ => Origin::Foreign(detail.unbind()),
        })
    };
    match *recipe {
        [] => Err(PyTypeError::new_err(
            "the types in the root's x cannot be pickled. Pass scatter an x of the same nesting on every rank.",
        )),
        [kind, dtype] => {
            let name = PyString::new(py, DType::ALL[usize::from(dtype)].name());
            Ok((Nesting::Leaf(0), smallvec![origin(kind, name.into_any())?]))
        }
        _ => {
            let (skeleton, tokens): (Bound<'_, PyAny>, Vec<_>) = loads(py, recipe)?.extract()?;
            let origins = tokens.into_iter().map(|(kind, it)| origin(kind, it));
            Ok((
                nesting::count(&skeleton)?.0,
                origins.collect::<PyResult<_>>()?,
            ))
        }
    }
}
