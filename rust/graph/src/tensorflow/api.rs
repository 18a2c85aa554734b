//! The part of TensorFlow's C API that defines ops and kernels, found in the loaded library.

use std::ffi::{CStr, c_char, c_int, c_void};

use alcoll_core::{Error, ErrorKind, Result};

const LIBRARY: &CStr = c"libtensorflow_framework.so.2";

/// Any of TensorFlow's opaque objects.
pub type Handle = *mut c_void;
type Text = *const c_char;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl Api {
            pub fn find() -> Result<Self> {
                Ok(Self {
                    $($name: {
                        let address = symbol(concat!(stringify!($name), "\0"))?;
                        type Function = unsafe extern "C" fn($($parameter),*) $(-> $result)?;
                        // SAFETY: the type is the one in TensorFlow's headers, whose ABI is stable.
                        unsafe { std::mem::transmute::<Handle, Function>(address) }
                    },)*
                })
            }
        }
    };
}

functions! {
    TF_NewStatus() -> Handle;
    TF_DeleteStatus(Handle);
    TF_SetStatus(Handle, c_int, Text);
    TF_GetCode(Handle) -> c_int;
    TF_Message(Handle) -> Text;

    TF_NewOpDefinitionBuilder(Text) -> Handle;
    TF_OpDefinitionBuilderAddAttr(Handle, Text);
    TF_OpDefinitionBuilderAddInput(Handle, Text);
    TF_OpDefinitionBuilderAddOutput(Handle, Text);
    TF_OpDefinitionBuilderSetShapeInferenceFunction(Handle, unsafe extern "C" fn(Handle, Handle));
    TF_ShapeInferenceContextSetUnknownShape(Handle, Handle);
    TF_RegisterOpDefinition(Handle, Handle);

    TF_NewKernelBuilder(
        Text,
        Text,
        unsafe extern "C" fn(Handle) -> Handle,
        unsafe extern "C" fn(Handle, Handle),
        unsafe extern "C" fn(Handle)
    ) -> Handle;
    TF_RegisterKernelBuilder(Text, Handle, Handle);
    TF_OpKernelConstruction_GetAttrSize(Handle, Text, *mut i32, *mut i32, Handle);
    TF_OpKernelConstruction_GetAttrString(Handle, Text, *mut c_char, usize, Handle);
    TF_OpKernelConstruction_GetAttrInt32(Handle, Text, *mut i32, Handle);
    TF_OpKernelConstruction_Failure(Handle, Handle);

    TF_NumInputs(Handle) -> c_int;
    TF_NumOutputs(Handle) -> c_int;
    TF_GetInput(Handle, c_int, *mut Handle, Handle);
    TF_SetOutput(Handle, c_int, Handle, Handle);
    TF_ExpectedOutputDataType(Handle, c_int) -> c_int;
    TF_AllocateOutput(Handle, c_int, c_int, *const i64, c_int, usize, Handle) -> Handle;
    TF_OpKernelContext_Failure(Handle, Handle);

    TF_TensorType(Handle) -> c_int;
    TF_NumDims(Handle) -> c_int;
    TF_Dim(Handle, c_int) -> i64;
    TF_TensorData(Handle) -> *mut u8;
    TF_DeleteTensor(Handle);
}

fn symbol(name: &str) -> Result<Handle> {
    // SAFETY: both names end in a NUL, and no library is loaded, so no foreign code runs. The
    // handle stays open, which keeps the function valid.
    let address = unsafe {
        let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr().cast()))
    };
    address.filter(|address| !address.is_null()).ok_or_else(|| {
        let problem = format!(
            "this TensorFlow has no {} in a loaded {}, so its graphs cannot make collective calls. Install TensorFlow 2.16 or later from PyPI, or call alcoll outside tf.function.",
            name.trim_end_matches('\0'),
            LIBRARY.to_string_lossy(),
        );
        Error::new(ErrorKind::Backend, problem)
    })
}

/// A `TF_Status`.
pub struct Status {
    api: &'static Api,
    pub raw: Handle,
}

impl Status {
    pub fn new(api: &'static Api) -> Self {
        // SAFETY: the function has no preconditions.
        let raw = unsafe { (api.TF_NewStatus)() };
        Self { api, raw }
    }

    /// A failure that Python raises as `tf.errors.UnknownError`. Some other codes mean to Keras
    /// that the data has run out, or that the step may be repeated.
    pub fn failure(api: &'static Api, text: &str) -> Self {
        const UNKNOWN: c_int = 2;
        Self::with_code(api, UNKNOWN, text)
    }

    /// `code` is a `TF_Code`.
    pub fn with_code(api: &'static Api, code: c_int, text: &str) -> Self {
        let (status, text) = (Self::new(api), format!("{text}\0"));
        // SAFETY: the status is live, and the text ends in a NUL.
        unsafe { (api.TF_SetStatus)(status.raw, code, text.as_ptr().cast()) };
        status
    }

    /// The outcome of the last function that was given this status.
    pub fn check(&self, kind: ErrorKind) -> Result<()> {
        // SAFETY: the status is live, and owns its message.
        unsafe {
            if (self.api.TF_GetCode)(self.raw) == 0 {
                return Ok(());
            }
            let text = CStr::from_ptr((self.api.TF_Message)(self.raw)).to_string_lossy();
            Err(Error::new(kind, format!("TensorFlow reports: {text}")))
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        // SAFETY: this is the status's only owner.
        unsafe { (self.api.TF_DeleteStatus)(self.raw) }
    }
}
