//! A front end's tensor, as core sees it.

pub(crate) mod strided;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::DType;
pub use strided::{Encoding, Layout};

/// The lengths of a tensor's axes.
pub type Shape = SmallVec<[usize; 4]>;

/// Copies lengths word by word. A call to `memcpy` would stall the loads that follow.
#[inline(always)]
pub(crate) fn shape_of(lengths: &[usize]) -> Shape {
    if lengths.len() > 4 {
        return Shape::from_slice(lengths);
    }
    Shape::from_buf_and_len(
        std::array::from_fn(|axis| lengths.get(axis).copied().unwrap_or(0)),
        lengths.len(),
    )
}

/// What a tensor holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Element {
    /// Numbers that can be reduced.
    Number(DType),
    /// Fixed-size items that can only be moved, with the name and size of their type.
    Opaque(Arc<(String, usize)>),
}

impl Element {
    /// The element type called `name`, of `size` bytes.
    pub fn named(name: &str, size: usize) -> Self {
        match DType::from_name(name) {
            Some(dtype) if dtype.size() == size => Self::Number(dtype),
            _ => Self::Opaque(Arc::new((name.to_owned(), size))),
        }
    }

    /// Bytes per element.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Opaque(opaque) => opaque.1,
        }
    }

    /// The name of the type.
    pub fn name(&self) -> &str {
        match self {
            Self::Number(dtype) => dtype.name(),
            Self::Opaque(opaque) => &opaque.0,
        }
    }

    /// The dtype, if these are numbers.
    #[inline]
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Number(dtype) => Some(*dtype),
            Self::Opaque(_) => None,
        }
    }
}

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Memory that the CPU can address.
    Host,
    /// The CUDA device with this index.
    Cuda(i32),
    /// The SYCL device with this index.
    Sycl(i32),
}

impl Device {
    /// `cuda` or `sycl`.
    pub fn kind(self) -> Option<&'static str> {
        [None, Some("cuda"), Some("sycl")][self.family() as usize]
    }

    /// The number among the devices of its kind.
    pub fn index(self) -> i32 {
        match self {
            Self::Host => 0,
            Self::Cuda(index) | Self::Sycl(index) => index,
        }
    }

    /// What ranks must agree on; the index is their own.
    #[inline]
    pub(crate) fn family(self) -> u64 {
        match self {
            Self::Host => 0,
            Self::Cuda(_) => 1,
            Self::Sycl(_) => 2,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(out, "the host"),
            Self::Cuda(index) => write!(out, "CUDA device {index}"),
            Self::Sycl(index) => write!(out, "SYCL device {index}"),
        }
    }
}

/// Borrowed memory with an element type and a shape.
#[derive(Debug)]
pub struct Tensor {
    pub(crate) data: *mut u8,
    pub(crate) element: Element,
    pub(crate) shape: Shape,
    pub(crate) bytes: usize,
    pub(crate) device: Device,
    /// Absent when the elements lie in row-major order and mean what they say.
    pub(crate) layout: Option<Box<Layout>>,
}

// SAFETY: the constructor makes its caller vouch for the memory on any thread.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Describes memory. `strides` are in bytes; `None` means row-major.
    ///
    /// # Safety
    /// Every element must stay valid, and writable if the tensor is a call's output, until the
    /// call that takes the tensor has ended.
    #[inline(always)]
    pub unsafe fn new(
        data: *mut u8,
        element: Element,
        shape: &[usize],
        strides: Option<&[isize]>,
        device: Device,
    ) -> Self {
        let size = element.size();
        let bytes = shape
            .iter()
            .fold(size, |bytes, &len| bytes.saturating_mul(len));
        let layout = (strides.filter(|_| bytes > 0))
            .and_then(|strides| Layout::unless_row_major(shape, strides, size));
        Self {
            data,
            element,
            shape: shape_of(shape),
            bytes,
            device,
            layout,
        }
    }

    /// Makes `tensors` one dense tensor on the host. Building it elsewhere and moving it there would
    /// stall the processor for a tenth of a small call.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub unsafe fn put_dense(
        tensors: &mut SmallVec<[Self; 1]>,
        data: *mut u8,
        dtype: DType,
        shape: &[usize],
    ) {
        assert!(tensors.is_empty());
        let first = tensors.as_mut_ptr();
        // SAFETY: an empty list has room for one, all of whose fields are written.
        unsafe {
            (&raw mut (*first).data).write(data);
            (&raw mut (*first).element).write(Element::Number(dtype));
            (&raw mut (*first).device).write(Device::Host);
            (&raw mut (*first).layout).write(None);
            (&raw mut (*first).bytes).write(
                shape
                    .iter()
                    .fold(dtype.size(), |all, &len| all.saturating_mul(len)),
            );
            (&raw mut (*first).shape).write(Shape::new());
            shape.iter().for_each(|&len| (*first).shape.push(len));
            tensors.set_len(1);
        }
    }

    /// Declares that the memory holds each value in `encoding`.
    pub fn set_encoding(&mut self, encoding: Encoding) {
        if self.bytes > 0 && encoding != Encoding::default() {
            let row_major = || Layout::row_major(self.bytes);
            self.layout.get_or_insert_with(row_major).encoding = encoding;
        }
    }

    /// Has the tensor packed if its numbers are not aligned, for code that needs them to be.
    pub fn require_alignment(&mut self) {
        let size = self.element.dtype().map_or(1, DType::size);
        if self.bytes > 0 && !self.data.addr().is_multiple_of(size) {
            self.layout
                .get_or_insert_with(|| Layout::row_major(self.bytes));
        }
    }

    /// How the bytes lie, unless the tensor is dense.
    pub fn layout(&self) -> Option<&Layout> {
        self.layout.as_deref()
    }

    /// The first element.
    pub fn data(&self) -> *mut u8 {
        self.data
    }

    /// What the tensor holds.
    pub fn element(&self) -> &Element {
        &self.element
    }

    /// The lengths of the axes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The size of all elements together.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether a backend can use the memory as it is.
    pub fn is_dense(&self) -> bool {
        self.layout.is_none()
    }

    /// The length of axis 0. A 0-d tensor counts as one row.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The shape of one row.
    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        (self.row_shape().iter()).fold(self.element.size(), |bytes, &len| bytes.saturating_mul(len))
    }

    /// The addresses from the lowest byte to the highest.
    pub(crate) fn span(&self) -> Range<usize> {
        let reach = self
            .layout
            .as_ref()
            .map_or(0..self.bytes as isize, |layout| layout.reach());
        let address = |offset| self.data.addr().wrapping_add_signed(offset);
        address(reach.start)..address(reach.end)
    }

    /// Whether the two tensors may share memory.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

impl Clone for Tensor {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self {
            element: self.element.clone(),
            shape: shape_of(&self.shape),
            layout: self.layout.clone(),
            ..*self
        }
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element {
            Element::Number(DType::BigInt) => write!(out, "int"),
            _ => write!(out, "{}{:?}", self.element.name(), self.shape()),
        }
    }
}
