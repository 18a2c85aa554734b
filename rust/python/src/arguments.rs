//! Sorts a vectorcall's arguments into parameters, and reads those that are no tensors.

use alcoll_core::{Algorithm, Kind, Op, TAG_LIMIT};
use alcoll_graph::portable_algorithms;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyString, PyTuple};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Param {
    X,
    Op,
    Root,
    Out,
    Algorithm,
    AsyncOp,
    Splits,
    Dst,
    Src,
    Tag,
    Obj,
    Color,
    Key,
}

/// Each parameter's name, and its default as `help` shows it.
const PARAMS: [(&str, &str); 13] = [
    ("x", "None"),
    ("op", "'sum'"),
    ("root", "0"),
    ("out", "None"),
    ("algorithm", "'auto'"),
    ("async_op", "False"),
    ("splits", "None"),
    ("dst", ""),
    ("src", ""),
    ("tag", "0"),
    ("obj", "None"),
    ("color", ""),
    ("key", "0"),
];

impl Param {
    #[inline]
    fn name(self) -> &'static str {
        PARAMS[self as usize].0
    }
}

pub const SEND: Kind = Kind::Send { to: 0, tag: 0 };

/// One of the functions that make a call.
pub struct Signature {
    pub name: &'static str,
    /// With its fields yet to be [read](Arguments::kind).
    pub kind: Kind,
    /// Those that are required, optional, and only keywords.
    params: [&'static [Param]; 3],
    pub doc: &'static str,
    /// The name in the module of a form that is no method, and has no default op. It is for use
    /// under Horovod's names, where neither Horovod's default nor ours would be safe.
    pub alias: Option<&'static str>,
}

impl Signature {
    pub const fn new(
        name: &'static str,
        kind: Kind,
        params: [&'static [Param]; 3],
        doc: &'static str,
    ) -> Self {
        Self {
            name,
            kind,
            params,
            doc,
            alias: None,
        }
    }

    pub const fn with_op(mut self, alias: &'static str) -> Self {
        self.alias = Some(alias);
        self
    }

    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.name.as_bytes().last() == Some(&b'_')
    }

    pub fn sends(&self) -> bool {
        self.params[0].contains(&Param::Dst)
    }

    pub fn makes_communicator(&self) -> bool {
        matches!(self.kind, Kind::Split { .. } | Kind::Dup)
    }

    /// The parameters as Python writes them, each after a comma.
    pub fn text(&self) -> String {
        let [required, optional, keyword] = self.params;
        let with_default = |param: &Param| match param {
            Param::Op if self.alias.is_some() => ", op=None".to_owned(),
            _ => format!(", {}={}", param.name(), PARAMS[*param as usize].1),
        };
        (required.iter().map(|param| format!(", {}", param.name())))
            .chain(optional.iter().map(with_default))
            .chain((!keyword.is_empty()).then(|| ", *".to_owned()))
            .chain(keyword.iter().map(with_default))
            .collect()
    }
}

type Value<'a, 'py> = Borrowed<'a, 'py, PyAny>;

pub struct Arguments<'a, 'py> {
    pub py: Python<'py>,
    pub signature: &'a Signature,
    values: [Option<Value<'a, 'py>>; PARAMS.len()],
    /// What did not fit the signature. The rest is still sorted, so that a rejected message
    /// knows its peer.
    problem: Option<Box<str>>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    #[inline]
    pub fn new(py: Python<'py>, signature: &'a Signature) -> Self {
        Self {
            py,
            signature,
            values: [None; _],
            problem: None,
        }
    }

    /// # Safety
    /// The last three arguments must be those of a vectorcall that lasts for `'a`.
    #[inline]
    pub unsafe fn parse(
        &mut self,
        values: *const *mut ffi::PyObject,
        positional: usize,
        keywords: *mut ffi::PyObject,
    ) {
        let (py, [required, optional, keyword]) = (self.py, self.signature.params);
        // SAFETY: the protocol has a value for each position and then for each keyword.
        let value = |index: usize| unsafe { Borrowed::from_ptr(py, *values.add(index)) };
        let mut params = required.iter().chain(optional);
        for index in 0..positional {
            match params.next() {
                Some(&param) => self.values[param as usize] = Some(value(index)),
                None => self.problem = Some("got too many positional arguments".into()),
            }
        }
        // SAFETY: if there are keywords, they are a tuple of strings.
        let Some(names) = (unsafe {
            Borrowed::from_ptr_or_opt(py, keywords).map(|it| it.cast_unchecked::<PyTuple>())
        }) else {
            return;
        };
        for (index, name) in names.iter_borrowed().enumerate() {
            let name = name.extract::<&str>().unwrap_or("?");
            if let Some(&param) = params.clone().chain(keyword).find(|it| it.name() == name) {
                self.values[param as usize] = Some(value(positional + index));
            } else {
                let problem = format!("got an unexpected or repeated argument '{name}'");
                self.problem = Some(problem.into());
            }
        }
    }

    #[inline(always)]
    fn lacks_op(&self) -> bool {
        self.signature.alias.is_some() && self.get(Param::Op).is_none()
    }

    /// Raises if the arguments do not fit the signature.
    #[inline]
    pub fn check(&self) -> PyResult<()> {
        let (name, mut required) = (self.signature.name, self.signature.params[0].iter());
        let missing = required.find(|&&param| self.values[param as usize].is_none());
        let problem = match (&self.problem, missing) {
            _ if self.lacks_op() => return Err(no_op(name)),
            (None, None) => return Ok(()),
            (Some(problem), _) => problem.to_string(),
            (_, Some(param)) => format!("is missing the argument '{}'", param.name()),
        };
        Err(PyTypeError::new_err(format!(
            "{name}() {problem}. Call it as {name}({}).",
            self.signature.text().trim_start_matches(", ")
        )))
    }

    /// Whether the arguments fit, and these are not among them.
    #[inline(always)]
    pub fn lacks<const N: usize>(&self, params: [Param; N]) -> bool {
        self.problem.is_none()
            && !self.lacks_op()
            && params.iter().all(|&param| self.get(param).is_none())
    }

    /// The argument, unless it is absent or None.
    #[inline]
    pub fn get(&self, param: Param) -> Option<Value<'a, 'py>> {
        self.values[param as usize].filter(|value| !value.is_none())
    }

    /// The argument, with None for an absent one.
    #[inline]
    pub fn get_or_none(&self, param: Param) -> Bound<'py, PyAny> {
        self.values[param as usize]
            .map_or_else(|| self.py.None().into_bound(self.py), Borrowed::to_owned)
    }

    #[inline]
    pub fn is_async(&self) -> PyResult<bool> {
        self.get(Param::AsyncOp)
            .map_or(Ok(false), |value| value.is_truthy())
    }

    /// `kind` with its fields as the arguments give them.
    #[inline(always)]
    pub fn kind(&self, mut kind: Kind, size: usize) -> PyResult<Kind> {
        use Kind::*;
        let number = |param: Param, least, most| {
            let value = self.values[param as usize];
            value.map_or(Ok(0), |value| integer(&value, param.name(), least, most))
        };
        let address = |peer: Param| -> PyResult<_> {
            let peer = rank(Some(&self.get_or_none(peer)), peer.name(), size)?;
            Ok((peer, number(Param::Tag, 0, (TAG_LIMIT - 1) as i64)? as u64))
        };
        if let Allreduce { op } | Reduce { op, .. } | ReduceScatter { op } = &mut kind {
            *op = self.op()?;
        }
        match &mut kind {
            Broadcast { root }
            | BroadcastObject { root }
            | Reduce { root, .. }
            | Gather { root }
            | Scatter { root } => {
                *root = rank(self.values[Param::Root as usize].as_deref(), "root", size)?
            }
            Send { to, tag } => (*to, *tag) = address(Param::Dst)?,
            Recv { from, tag } => (*from, *tag) = address(Param::Src)?,
            Split { color, key } => {
                let any = |param| number(param, i64::MIN, i64::MAX);
                *color = self
                    .get(Param::Color)
                    .map(|_| any(Param::Color))
                    .transpose()?;
                *key = any(Param::Key)?;
            }
            _ => (),
        }
        Ok(kind)
    }

    #[inline]
    pub fn op(&self) -> PyResult<Op> {
        op(self.values[Param::Op as usize].as_deref())
    }

    #[inline]
    pub fn algorithm(&self) -> PyResult<Option<Algorithm>> {
        algorithm(self.get(Param::Algorithm).as_deref(), self.signature.kind)
    }

    /// The arguments that were given.
    pub fn by_name(&self) -> PyResult<Bound<'py, PyDict>> {
        let given = PARAMS.iter().zip(self.values);
        given
            .filter_map(|((name, _), value)| Some((name, value?)))
            .into_py_dict(self.py)
    }

    pub fn splits(&self) -> PyResult<Option<Vec<usize>>> {
        let Some(value) = self.get(Param::Splits) else {
            return Ok(None);
        };
        let rows = value
            .try_iter()
            .map_err(|_| wrong_type(&value, "splits", "a sequence of integers"))?;
        // One more than any job has ranks, so that an endless iterator is refused too.
        (rows
            .take(1 << 20)
            .map(|rows| Ok(integer(&rows?, "each entry of splits", 0, i64::MAX)? as usize)))
        .collect::<PyResult<_>>()
        .map(Some)
    }

    /// The rows to come from each rank, which the torch.distributed backend puts on its splits.
    pub fn expected(&self) -> PyResult<Option<Vec<usize>>> {
        let is_marked = |value: &Bound<'_, PyAny>| {
            value.is_instance_of::<PyList>() && !value.is_exact_instance_of::<PyList>()
        };
        let Some(splits) = self.get(Param::Splits).filter(|value| is_marked(value)) else {
            return Ok(None);
        };
        let rows = splits.getattr_opt(pyo3::intern!(splits.py(), "alcoll_expected"))?;
        rows.map(|rows| rows.extract()).transpose()
    }
}

#[cold]
fn no_op(name: &str) -> PyErr {
    PyTypeError::new_err(format!(
        "{name}() needs an op here, since Horovod's default is the mean and alcoll's is the sum. Pass op=\"avg\" (Average) or op=\"sum\" (Sum)."
    ))
}

#[cold]
fn wrong_type(value: &Bound<'_, PyAny>, name: &str, wanted: &str) -> PyErr {
    let found = (value.get_type().name()).map_or_else(|_| "that".to_owned(), |it| it.to_string());
    PyTypeError::new_err(format!("{name} must be {wanted}, not {found}"))
}

#[inline]
pub fn integer(value: &Bound<'_, PyAny>, name: &str, least: i64, most: i64) -> PyResult<i64> {
    match value.extract::<i64>() {
        Ok(number) if (least..=most).contains(&number) => Ok(number),
        Err(error) if !error.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(wrong_type(value, name, "an integer"))
        }
        _ => Err(PyValueError::new_err(format!(
            "{name} is {value}, but must be from {least} to {most}"
        ))),
    }
}

/// 0 if absent.
#[inline]
pub fn rank(value: Option<&Bound<'_, PyAny>>, name: &str, size: usize) -> PyResult<usize> {
    value.map_or(Ok(0), |it| {
        Ok(integer(it, name, 0, size as i64 - 1)? as usize)
    })
}

#[inline]
pub fn op(value: Option<&Bound<'_, PyAny>>) -> PyResult<Op> {
    value.map_or(Ok(Op::Sum), |it| {
        choose(it, "op", Op::ALL.into_iter(), Op::name)
    })
}

#[inline]
pub fn algorithm(value: Option<&Bound<'_, PyAny>>, kind: Kind) -> PyResult<Option<Algorithm>> {
    let Some(value) = value else { return Ok(None) };
    let portable = portable_algorithms(kind).iter().copied().map(Some);
    let name = |choice: Option<Algorithm>| choice.map_or("auto", Algorithm::name);
    choose(value, "algorithm", [None].into_iter().chain(portable), name)
}

#[inline]
fn choose<T: Copy>(
    value: &Bound<'_, PyAny>,
    param: &str,
    choices: impl Iterator<Item = T> + Clone,
    name: impl Fn(T) -> &'static str,
) -> PyResult<T> {
    let list = || choices.clone().map(&name).collect::<Vec<_>>().join(", ");
    let no_string = |_| wrong_type(value, param, &format!("a string ({})", list()));
    let text = value.cast::<PyString>().map_err(no_string)?.to_str()?;
    let unknown = || format!("unknown {param} {text:?}. Choose one of: {}.", list());
    let found = (choices.clone()).find(|&it| name(it).eq_ignore_ascii_case(text));
    found.ok_or_else(|| PyValueError::new_err(unknown()))
}
