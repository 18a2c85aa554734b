/* The double of the runtime API: capture and graphs. */
#include "runtime.h"

using namespace doubles;

struct CUgraph_st {
    std::shared_ptr<const Graph> work;
};
struct CUgraphExec_st : CUgraph_st {};

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return *mode = cudaStreamCaptureMode(exchange_capture_mode(*mode)), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status) {
    const Lock lock(state);
    Stream &stream = stream_of(handle);
    if (is_barred(stream)) return fail(cudaErrorStreamCaptureImplicit);
    *status = stream.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* The graph is a stand-in that tells captures apart. It has no nodes to add to. */
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **,
                                     size_t *count) {
    const Lock lock(state);
    if (const cudaError_t error = cudaStreamIsCapturing(handle, status)) return error;
    Stream &stream = stream_of(handle);
    if (id) *id = capture_id(stream);
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(stream.capture.get());
    if (nodes) *nodes = nullptr;
    if (count) *count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return begin_capture(stream_of(stream), mode), cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = new CUgraph_st{std::make_shared<Graph>(end_capture(stream_of(stream)))};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    return *ready = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph,
                                          unsigned long long flags) {
    return cudaGraphInstantiate(ready, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    REQUIRE(!nodes, "a graph's nodes are not modelled");
    return *count = graph->work->work.size(), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    enqueue_in(ready->work->sequences, stream_of(stream), [graph = ready->work](Stream &on) {
        for (const Work &work : graph->work) work(on);
    });
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) { return delete ready, cudaSuccess; }
}
