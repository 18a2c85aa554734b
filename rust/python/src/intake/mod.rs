//! Turns Python objects into core's tensors, and results back into the same kind of object.
//!
//! NumPy, torch and Python's numbers are read here, since their cost per call matters. All else
//! goes through `alcoll._adapters`, which gives a NumPy array, a DLPack capsule or a memoryview.
//! No framework is ever imported: one that the user has not imported cannot have made the object.

mod buffer;
mod dlpack;
mod memory;
pub mod nesting;
mod number;
pub mod numpy;
mod numpy_memory;
mod predicate;
pub mod recipe;
mod results;
pub mod torch;
mod usm;

use alcoll_core::{Block, Call, Device, Kind, Tensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyCapsule, PyDict, PyTuple};
use smallvec::SmallVec;

use nesting::Nesting;
pub use results::Origin;
use results::{Answer, Origins};

use crate::state::held::Objects;

/// The module that takes over a call with a torch tensor that needs a gradient.
pub const AUTOGRAD: &str = "alcoll.torch._autograd";

/// Why a call's arguments were not taken in.
pub enum Declined {
    /// The framework's module of this name is to make the call, which has taken no turn.
    Divert(String),
    Raise(PyErr),
}

impl From<PyErr> for Declined {
    fn from(error: PyErr) -> Self {
        Self::Raise(error)
    }
}

impl Declined {
    /// For a `caller` whose calls no framework can take over.
    #[cold]
    pub fn into_error(self, caller: &str) -> PyErr {
        match self {
            Self::Raise(error) => error,
            Self::Divert(_) => PyTypeError::new_err(format!(
                "{caller} takes only tensors that have values and need no gradient. Call it outside graphs, tapes and jit, on x.detach() or under torch.no_grad()."
            )),
        }
    }
}

type Taken<T = ()> = Result<T, Declined>;

/// What a call does with a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Reads it, and writes the result over it.
    Update,
}

/// Who made a call's device tensors, and so says which stream they are ordered on.
#[derive(Default)]
pub struct Producers {
    pub has_torch: bool,
    /// A torch tensor on a SYCL device, which torch numbers differently from DLPack.
    pub xpu: Option<Py<PyAny>>,
    /// Each an `_adapters.Producer`.
    pub others: Vec<Py<PyAny>>,
}

/// The Python side of one call: what it keeps alive, and how its result comes about.
#[derive(Default)]
pub struct Plan {
    /// What keeps the tensors' memory valid.
    pub objects: Objects,
    pub producers: Producers,
    /// Whether a torch tensor that needs a gradient diverts the call, and autograd hears of writes.
    pub watches_gradients: bool,
    /// Whether the outputs are the user's own tensors.
    pub writes_given: bool,
    answer: Answer,
    blocks: Vec<Block>,
    /// The torch tensors that the call writes.
    written: SmallVec<[Py<PyAny>; 1]>,
    /// To call once the results are there: they assign variables.
    commits: Vec<Py<PyAny>>,
}

impl Plan {
    /// For a call that was taken in without a plan, and reads at most `x`. If there is no `result`
    /// yet, it is an exchange's, and `x` is a NumPy array.
    pub fn for_array(
        x: Bound<'_, PyAny>,
        result: Option<Bound<'_, PyAny>>,
        writes_given: bool,
    ) -> Self {
        let rows = || {
            let origin = numpy::dtype(&x).map(|dtype| Origin::NumPy(dtype.unbind()));
            Answer::Rows(Nesting::Leaf(0), origin.into_iter().collect())
        };
        Self {
            writes_given,
            answer: result.map_or_else(rows, |result| Answer::Given(result.unbind())),
            objects: Objects::from_iter([x.unbind()]),
            ..Self::default()
        }
    }

    /// For a call that only reads `x`.
    pub fn read(&mut self, call: &mut Call, x: &Bound<'_, PyAny>) -> Taken {
        self.take_all(call, x, Access::Read, drop).map(drop)
    }

    /// For a call that fills `out` or works on it in place, and returns it.
    #[inline]
    pub fn write(&mut self, call: &mut Call, out: Bound<'_, PyAny>, access: Access) -> Taken {
        self.take_all(call, &out, access, drop)?;
        self.answer = Answer::Given(out.unbind());
        (self.writes_given, call.writes_given) = (true, true);
        Ok(())
    }

    /// For a call that reads `x` and gives a result, in `out` or in new tensors.
    pub fn transform(
        &mut self,
        call: &mut Call,
        x: Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        rank: usize,
        size: usize,
    ) -> Taken {
        let py = x.py();
        if x.is_none() && matches!(call.kind, Kind::Scatter { root } if root != rank) {
            self.answer = Answer::RowsByRecipe;
            return out.map_or(Ok(()), |out| self.write(call, out.clone(), Access::Write));
        }
        let mut origins = Origins::new();
        let nesting = self.take_all(call, &x, Access::Read, |origin| origins.push(origin))?;
        if call.kind == (Kind::Scatter { root: rank }) && call.device() == Device::Host {
            call.extras.get_or_insert_default().recipe =
                recipe::write(py, &nesting, &origins, &call.inputs);
        }
        if !call.kind.has_result(rank) {
            return Ok(());
        }
        if let Some(out) = out {
            let wanted = (call.extras.as_mut()).map(|extras| std::mem::take(&mut extras.structure));
            self.write(call, out.clone(), Access::Write)?;
            if call.extras.as_ref().map_or("", |it| &it.structure) != wanted.unwrap_or_default() {
                let problem = "out must be nested like x, with the same lengths and keys";
                return Err(PyValueError::new_err(problem).into());
            }
        } else if call.kind.is_exchange() {
            self.answer = Answer::Rows(nesting, origins);
        } else {
            let mut results = SmallVec::new();
            for (origin, input) in origins.into_iter().zip(&call.inputs) {
                let shape = call.kind.result_shape(input, rank, size);
                let (fresh, tensor) = origin.allocate(py, input, shape, &mut self.objects)?;
                results.push(fresh);
                call.outputs.push(tensor);
            }
            self.answer = Answer::Fresh(nesting, results);
        }
        Ok(())
    }

    /// For the calls that move objects.
    pub fn pickle(&mut self, call: &mut Call, object: Bound<'_, PyAny>, rank: usize) -> Taken {
        let (py, root) = (object.py(), call.kind.root());
        if root.is_some_and(|root| root != rank) {
            self.answer = Answer::Object;
            return self.read(call, &PyBytes::new(py, b""));
        }
        let bytes = recipe::dumps(&object)?;
        // A pickle cuts a torch tensor off from its gradient. It names torch's functions if so.
        if self.watches_gradients && bytes.contains(PyBytes::new(py, b"torch._"))? {
            adapters(py)?.call_method1("check_torch_pickle", (&object,))?;
        }
        self.answer = root.map_or(Answer::Objects, |_| Answer::Given(object.unbind()));
        self.read(call, &bytes)
    }

    /// Takes in every tensor of `value`, and records its nesting in the call.
    #[inline(always)]
    fn take_all(
        &mut self,
        call: &mut Call,
        value: &Bound<'_, PyAny>,
        access: Access,
        mut note: impl FnMut(Origin),
    ) -> Taken<Nesting> {
        let mut structure = String::new();
        let nesting = nesting::walk(value, &mut structure, &mut |leaf| {
            self.take(leaf, access, call).map(&mut note)
        })?;
        if !structure.is_empty() {
            call.extras.get_or_insert_default().structure = structure;
        }
        Ok(nesting)
    }

    /// Adds `object` to the call's inputs, its outputs or both.
    #[inline]
    fn take(
        &mut self,
        object: &Bound<'_, PyAny>,
        access: Access,
        call: &mut Call,
    ) -> Taken<Origin> {
        let writes = access != Access::Read;
        // Each framework is first tried without looking it up, which needs it to have been seen.
        if let Some(api) = numpy::known(object) {
            let (tensor, origin) = api.take(object, writes)?;
            self.add(object, tensor, access, call);
            Ok(origin)
        } else if let Some(api) = torch::known(object) {
            if self.watches_gradients && api.needs_gradient(object, writes)? {
                return Err(Declined::Divert(AUTOGRAD.to_owned()));
            }
            let tensor = api.take(object, &mut self.objects)?;
            if writes && self.watches_gradients {
                self.written.push(object.clone().unbind());
            }
            self.producers.has_torch = true;
            if let Device::Sycl(_) = tensor.device() {
                self.producers.xpu = Some(object.clone().unbind());
            }
            self.add(object, tensor, access, call);
            Ok(Origin::Torch(object.clone().unbind()))
        } else {
            self.take_other(object, access, call)
        }
    }

    #[inline(always)]
    fn add(&mut self, owner: &Bound<'_, PyAny>, tensor: Tensor, access: Access, call: &mut Call) {
        self.objects.push(owner.clone().unbind());
        match access {
            Access::Read => call.inputs.push(tensor),
            Access::Write => call.outputs.push(tensor),
            Access::Update => {
                call.inputs.push(tensor.clone());
                call.outputs.push(tensor);
            }
        }
    }

    #[inline(never)]
    fn take_other(
        &mut self,
        object: &Bound<'_, PyAny>,
        access: Access,
        call: &mut Call,
    ) -> Taken<Origin> {
        let py = object.py();
        if let Some((tensor, block)) = number::take(object, access)? {
            let dtype = tensor.element().dtype().expect("a number");
            call.inputs.push(tensor);
            self.blocks.push(block);
            return Ok(Origin::Number(dtype));
        }
        if numpy::discover(py)? | torch::discover(py)? {
            return self.take(object, access, call);
        }
        let writes = access != Access::Read;
        let adapted = adapters(py)?.call_method1(intern!(py, "adapt"), (object, writes))?;
        // A `Divert` has one field, and an `Adapted` four.
        if adapted.len()? == 1 {
            return Err(Declined::Divert(adapted.get_item(0)?.extract()?));
        }
        let (source, target, maker, commit): (
            Bound<'_, PyAny>,
            Bound<'_, PyAny>,
            _,
            Option<Py<PyAny>>,
        ) = adapted.extract()?;
        self.commits.extend(commit);
        match access {
            Access::Update if !source.is(&target) => {
                self.take_view(&target, None, Access::Write, call)?;
                self.take_view(&source, maker, Access::Read, call)
            }
            Access::Read => self.take_view(&source, maker, access, call),
            _ => self.take_view(&target, maker, access, call),
        }
    }

    /// Takes what an adapter gave.
    fn take_view(
        &mut self,
        view: &Bound<'_, PyAny>,
        maker: Option<Py<PyAny>>,
        access: Access,
        call: &mut Call,
    ) -> Taken<Origin> {
        let (tensor, writable) =
            if view.is_instance_of::<PyCapsule>() || view.is_exact_instance_of::<PyTuple>() {
                take_exported(view)?
            } else if view.is_instance_of::<pyo3::types::PyMemoryView>() {
                buffer::take(view)?
            } else {
                return self
                    .take(view, access, call)
                    .map(|origin| maker.map_or(origin, Origin::Foreign));
            };
        if access != Access::Read && !writable {
            return Err(read_only().into());
        }
        if let Some(producer) = maker.as_ref().filter(|_| tensor.device() != Device::Host) {
            self.producers.others.push(producer.clone_ref(view.py()));
            self.add(view, tensor, access, call);
            return Ok(Origin::Producer(producer.clone_ref(view.py())));
        }
        let maker =
            adapters(view.py())?.call_method1("with_dtype", (maker, tensor.element().name()))?;
        self.add(view, tensor, access, call);
        Ok(Origin::Foreign(maker.unbind()))
    }
}

pub fn adapters(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static ADAPTERS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    ADAPTERS
        .get_or_try_init(py, || py.import("alcoll._adapters").map(Bound::unbind))
        .map(|module| module.bind(py))
}

/// A module, if the user has imported it.
fn imported<'py>(py: Python<'py>, name: &str) -> Option<Bound<'py, PyAny>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let modules = MODULES.import(py, "sys", "modules").ok()?;
    modules.get_item(name).ok()?.filter(|it| !it.is_none())
}

/// The tensor in a capsule or in a description of SYCL memory, and whether it may be written.
fn take_exported(view: &Bound<'_, PyAny>) -> PyResult<(Tensor, bool)> {
    view.cast::<PyCapsule>()
        .map_or_else(|_| usm::take(view), dlpack::take_capsule)
}

#[cold]
fn read_only() -> PyErr {
    PyValueError::new_err(
        "cannot write to a read-only tensor. Pass a writable copy, or use the form that returns a new tensor.",
    )
}
