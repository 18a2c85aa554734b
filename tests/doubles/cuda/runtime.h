/* What the parts of the cudart double share. */
#pragma once

#include <cuda_runtime_api.h>

#include "double.h"

namespace doubles {

/* Makes this the thread's last error. */
cudaError_t fail(cudaError_t code);

inline bool exists(int device) { return device >= 0 && device < device_count(); }

inline Stream &own_stream(cudaStream_t handle, const char *call) {
    Stream &stream = stream_of(handle);
    REQUIRE(stream.device == current_device(), "%s on a stream of device %d while %d is current",
            call, stream.device, current_device());
    return stream;
}

} // namespace doubles
