//! The inputs and outputs of one run of a kernel.

use std::ffi::c_int;

use alcoll_core::{Device, Element, ErrorKind, Result, Shape, Tensor, bail, quarantine};

use super::api::{Api, Handle, Status};

/// A `TF_OpKernelContext`, and references to the tensors that were taken from it.
pub struct Context {
    api: &'static Api,
    raw: Handle,
    status: Status,
    held: Vec<Handle>,
}

// SAFETY: TensorFlow ties none of these objects to a thread.
unsafe impl Send for Context {}

impl Context {
    /// # Safety
    /// `raw` must be the context of a running CPU kernel. Neither the result nor a tensor that it
    /// gives may be used after that kernel has returned.
    pub unsafe fn new(api: &'static Api, raw: Handle) -> Self {
        let (status, held) = (Status::new(api), Vec::new());
        Self {
            api,
            raw,
            status,
            held,
        }
    }

    /// How many inputs and outputs the op has.
    pub fn counts(&self) -> (usize, usize) {
        // SAFETY: the context is live.
        unsafe {
            let inputs = (self.api.TF_NumInputs)(self.raw);
            (inputs as usize, (self.api.TF_NumOutputs)(self.raw) as usize)
        }
    }

    fn hold_input(&mut self, index: usize) -> Result<Handle> {
        let mut tensor = std::ptr::null_mut();
        // SAFETY: the context and status are live, and TensorFlow checks the index.
        unsafe { (self.api.TF_GetInput)(self.raw, index as c_int, &mut tensor, self.status.raw) };
        self.status.check(ErrorKind::Backend)?;
        self.held.push(tensor);
        Ok(tensor)
    }

    pub fn input(&mut self, index: usize) -> Result<Tensor> {
        let (api, tensor) = (self.api, self.hold_input(index)?);
        // SAFETY: the tensor is held for as long as `self`, and a CPU kernel's are dense and on
        // the host.
        unsafe {
            let element = element((api.TF_TensorType)(tensor))?;
            let axes = 0..(api.TF_NumDims)(tensor);
            let shape: Shape = axes.map(|at| (api.TF_Dim)(tensor, at) as usize).collect();
            let data = (api.TF_TensorData)(tensor);
            Ok(Tensor::new(data, element, &shape, None, Device::Host))
        }
    }

    /// Makes an output, whose dtype the graph has fixed.
    pub fn allocate(&mut self, index: usize, shape: &[usize]) -> Result<Tensor> {
        assert!(index < self.counts().1);
        let (api, index) = (self.api, index as c_int);
        let lengths: Vec<i64> = shape.iter().map(|&length| length as i64).collect();
        // SAFETY: the index is an output's, and the new tensor is held for as long as `self`.
        unsafe {
            let dtype = (api.TF_ExpectedOutputDataType)(self.raw, index);
            let element = element(dtype)?;
            let tensor = (api.TF_AllocateOutput)(
                self.raw,
                index,
                dtype,
                lengths.as_ptr(),
                lengths.len() as c_int,
                shape.iter().product::<usize>() * element.size(),
                self.status.raw,
            );
            self.status.check(ErrorKind::Memory)?;
            self.held.push(tensor);
            let data = (api.TF_TensorData)(tensor);
            Ok(Tensor::new(data, element, shape, None, Device::Host))
        }
    }

    /// Gives an input as an output.
    pub fn pass_on(&mut self, input: usize, output: usize) -> Result<()> {
        let tensor = self.hold_input(input)?;
        // SAFETY: all three objects are live, and TensorFlow checks the index.
        unsafe { (self.api.TF_SetOutput)(self.raw, output as c_int, tensor, self.status.raw) };
        self.status.check(ErrorKind::Backend)
    }

    /// Ends the graph's run with this message.
    pub fn fail(&mut self, text: &str) {
        if quarantine::is_active() {
            // A library may still write to the tensors, so they must never be freed.
            self.held.clear();
        }
        self.end_with(&Status::failure(self.api, text));
    }

    pub fn end_with(&mut self, status: &Status) {
        // SAFETY: the context and status are live.
        unsafe { (self.api.TF_OpKernelContext_Failure)(self.raw, status.raw) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for &tensor in &self.held {
            // SAFETY: each handle is a reference of our own, released only here.
            unsafe { (self.api.TF_DeleteTensor)(tensor) }
        }
    }
}

/// The elements of a `TF_DataType`, under the names that eager calls give them.
fn element(dtype: c_int) -> Result<Element> {
    let (name, size) = match dtype {
        1 => ("float32", 4),
        2 => ("float64", 8),
        3 => ("int32", 4),
        4 => ("uint8", 1),
        5 => ("int16", 2),
        6 => ("int8", 1),
        8 => ("complex64", 8),
        9 => ("int64", 8),
        10 => ("bool", 1),
        14 => ("bfloat16", 2),
        17 => ("uint16", 2),
        18 => ("complex128", 16),
        19 => ("float16", 2),
        22 => ("uint32", 4),
        23 => ("uint64", 8),
        24 => ("float8_e5m2", 1),
        25 => ("float8_e4m3fn", 1),
        _ => bail!(
            Type,
            "a graph cannot pass TensorFlow's dtype number {dtype} to a collective. Cast the tensor."
        ),
    };
    Ok(Element::named(name, size))
}
