/* Stands in for torch's CUDA kernels: each aten op runs its CPU one on its stream's thread.
 *
 * The host must give results their shapes without waiting for the stream, so it first rehearses the
 * op on zeros. It waits only where values decide the outcome, as torch does for `nonzero`. Queued
 * work holds addresses and no device tensors, so the caching allocator reuses memory as on a GPU.
 */
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <shared_mutex>
#include <torch/library.h>

#include "double.h"

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

namespace {

/* These have CUDA forms that launch no kernel, as views do. */
const std::set<std::string> NATIVE = {
    "aten::_efficientzerotensor", "aten::_local_scalar_dense", "aten::empty", "aten::empty_strided",
    "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_"};

/* The process must not take torch down under a running op. */
auto &exiting = *new std::shared_mutex;

/* Keeps autograd, autocast and Python's modes away from the ops that the double itself calls. */
struct Plain : c10::impl::ForceDispatchKeyGuard {
    Plain()
        : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                c10::default_excluded_set |
                                    c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

/* Where a device tensor's elements are. */
struct Layout {
    void *address;
    std::vector<int64_t> sizes, strides;
    at::ScalarType type;
    bool is_conj, is_neg;
    size_t bytes;

    explicit Layout(const Tensor &tensor)
        : address(tensor.data_ptr()), sizes(tensor.sizes().vec()), strides(tensor.strides().vec()),
          type(tensor.scalar_type()), is_conj(tensor.is_conj()), is_neg(tensor.is_neg()),
          bytes(tensor.numel() ? tensor.itemsize() : 0) {
        for (size_t axis = 0; bytes && axis < sizes.size(); ++axis)
            bytes += (sizes[axis] - 1) * strides[axis] * tensor.itemsize();
    }

    Tensor with_flags(Tensor tensor) const {
        tensor._set_conj(is_conj);
        tensor._set_neg(is_neg);
        return tensor;
    }

    /* A CPU tensor of this layout, with a copy of the bytes or else with zeros. */
    Tensor on_host(const char *source = nullptr) const {
        const Tensor made = at::empty_strided(sizes, strides, at::TensorOptions(type));
        if (bytes && source) std::memcpy(made.data_ptr(), source, bytes);
        if (bytes && !source) std::memset(made.data_ptr(), 0, bytes);
        return with_flags(made);
    }

    /* For work that is running: the device's own bytes, as a CPU tensor. */
    Tensor shadow(doubles::Stream &on, doubles::Use use, const char *who) const {
        char *start = doubles::touch(on, address, bytes, use, who);
        if (!start) return on_host();
        REQUIRE(doubles::reaches(on.device, address), "%s uses another device's memory", who);
        return with_flags(at::from_blob(start, sizes, strides, at::TensorOptions(type)));
    }
};

/* The value, with each tensor in it replaced. */
IValue map_tensors(const IValue &value, const std::function<Tensor(const Tensor &)> &change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : Tensor();
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index)
        list.set(index, map_tensors(list.get(index), change));
    return list;
}

std::vector<Tensor> tensors_in(const Stack &values) {
    std::vector<Tensor> found;
    for (const IValue &value : values)
        map_tensors(value, [&](const Tensor &each) { return found.emplace_back(each); });
    return found;
}

/* One call of an op, with nothing in it that keeps device memory or needs the GIL to end. */
struct Call {
    struct Operand {
        Layout layout;
        doubles::Use use;
        /* The value of one that is on the host. */
        Tensor constant;
    };

    OperatorHandle op;
    /* Each tensor in these only marks a place. */
    Stack arguments;
    std::vector<Operand> operands;
    std::optional<uint64_t> seed;

    const char *name() const { return op.schema().name().c_str(); }

    Stack run(const std::vector<Tensor> &tensors) const {
        Stack stack;
        auto next = tensors.begin();
        for (const IValue &argument : arguments)
            stack.push_back(map_tensors(argument, [&](const Tensor &) { return *next++; }));
        if (seed)
            stack[*op.schema().argumentIndexWithName("generator")] =
                at::detail::createCPUGenerator(*seed);
        op.callBoxed(stack);
        return stack;
    }

    std::vector<Tensor> tensors(const std::function<Tensor(const Operand &)> &make) const {
        std::vector<Tensor> made;
        for (const Operand &each : operands)
            made.push_back(each.constant.defined() ? each.constant : make(each));
        return made;
    }
};

c10::Device device_of(const Stack &arguments) {
    for (const Tensor &each : tensors_in(arguments))
        if (each.is_cuda()) return each.device();
    for (const IValue &each : arguments)
        if (each.isDevice() && each.toDevice().has_index()) return each.toDevice();
    return {c10::kCUDA, c10::cuda::current_device()};
}

/* Draws from the CUDA generator, so that its seed and state mean what they do on a GPU. */
uint64_t draw_seed(const IValue &given, c10::Device device) {
    at::Generator generator =
        given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
    const std::lock_guard lock(generator.mutex());
    const uint64_t offset = generator.get_offset();
    generator.set_offset(offset + 4);
    return generator.current_seed() * 1000003 + offset;
}

Call describe(const OperatorHandle &op, const Stack &arguments, c10::Device device) {
    static const Tensor &place = *new Tensor(at::empty_strided({}, {}, at::TensorOptions()));
    Call call{op};
    for (size_t index = 0; index < arguments.size(); ++index) {
        const c10::Argument &formal = op.schema().arguments()[index];
        const bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
        IValue value = map_tensors(arguments[index], [&](const Tensor &each) {
            const bool may_be_on_host = each.dim() == 0 || formal.name() == "indices";
            TORCH_CHECK(each.device() == device || (each.is_cpu() && may_be_on_host && !is_written),
                        "Expected all tensors to be on the same device, but ", call.name(),
                        " got ", device, " and ", each.device());
            const Tensor constant = each.is_cpu() ? each.clone() : Tensor();
            if (each.unsafeGetTensorImpl()->is_wrapped_number() && each.is_cpu())
                constant.unsafeGetTensorImpl()->set_wrapped_number(true);
            call.operands.push_back(
                {Layout(each), is_written ? doubles::WRITE : doubles::READ, constant});
            return place;
        });
        if (value.isDevice()) value = c10::Device(c10::kCPU);
        if (formal.name() == "generator") call.seed = draw_seed(std::exchange(value, {}), device);
        call.arguments.push_back(value);
    }
    return call;
}

bool needs_values(const Call &call) {
    const OperatorHandle &op = call.op;
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
           (op.hasTag(at::Tag::nondeterministic_seeded) && !call.seed);
}

/* What the op does on the host, to these tensors. */
struct Rehearsal {
    std::vector<Tensor> tensors;
    Stack results;
    /* Whether it had the real values, so that its outcome is the op's. */
    bool is_final;
};

Rehearsal rehearse(const Call &call, doubles::Stream &stream) {
    /* These are often large, and their shapes can cause no error. */
    if (const std::string name = call.name(); name == "aten::fill_" || name == "aten::zero_")
        if (call.operands.size() == 1) {
            const Tensor one = at::empty_strided({}, {}, call.operands[0].layout.type);
            const Layout &layout = call.operands[0].layout;
            call.run({one});
            const Tensor all = one.expand(layout.sizes);
            return {{all}, {all}, false};
        }
    if (!needs_values(call)) try {
            const auto zeros = call.tensors([](auto &each) { return each.layout.on_host(); });
            return {zeros, call.run(zeros), false};
        } catch (const c10::Error &) {
            /* The zeros may be to blame, as divisors are. */
        }
    std::vector<Tensor> copies;
    doubles::finish(stream, [&](doubles::Stream &on) {
        copies = call.tensors([&](const Call::Operand &each) {
            const Layout &at = each.layout;
            return at.on_host(doubles::touch(on, at.address, at.bytes, doubles::READ, call.name()));
        });
    });
    return {copies, call.run(copies), true};
}

/* The results that are new tensors, by their places among all results. */
using Fresh = std::vector<std::pair<size_t, Layout>>;

void execute(doubles::Stream &on, const Call &call, const Fresh &fresh, const Rehearsal &known) {
    const std::shared_lock lock(exiting);
    const Plain plain;
    try {
        const auto shadows =
            call.tensors([&](auto &each) { return each.layout.shadow(on, each.use, call.name()); });
        for (size_t index = 0; known.is_final && index < shadows.size(); ++index)
            if (call.operands[index].use == doubles::WRITE)
                shadows[index].copy_(known.tensors[index]);
        const auto results = tensors_in(known.is_final ? known.results : call.run(shadows));
        for (const auto &[index, layout] : fresh)
            layout.shadow(on, doubles::WRITE, call.name()).copy_(results[index]);
    } catch (const c10::Error &error) {
        doubles::violation("%s failed on the device: %s", call.name(),
                           error.what_without_backtrace());
    }
}

void launch(const OperatorHandle &op, Stack *stack) {
    const Plain plain;
    const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    const c10::Device device = device_of(arguments);
    const c10::cuda::CUDAGuard guard(device);
    doubles::Stream &stream = doubles::stream_of(c10::cuda::getCurrentCUDAStream().stream());
    Call call = describe(op, arguments, device);
    Rehearsal rehearsal = rehearse(call, stream);

    const std::vector<Tensor> given = tensors_in(arguments);
    for (size_t index = 0; index < given.size(); ++index) {
        const Tensor &model = rehearsal.tensors[index];
        if (given[index].sizes() == model.sizes()) continue;
        given[index].resize_(model.sizes()).as_strided_(model.sizes(), model.strides());
        call.operands[index].layout = Layout(given[index]);
    }
    Fresh fresh;
    size_t place = 0;
    for (const IValue &result : rehearsal.results)
        stack->push_back(map_tensors(result, [&](const Tensor &model) {
            const size_t own = place++;
            for (size_t index = 0; index < given.size(); ++index)
                if (model.is_same(rehearsal.tensors[index])) return given[index];
            const Tensor dense = model.is_non_overlapping_and_dense() ? model : model.contiguous();
            const Tensor made =
                at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device));
            fresh.emplace_back(own, Layout(made));
            return made;
        }));
    if (!rehearsal.is_final) rehearsal = {};
    doubles::count("kernel launches");
    doubles::enqueue(stream, [call, fresh, rehearsal](doubles::Stream &on) {
        execute(on, call, fresh, rehearsal);
    });
}

/* torch's own code takes every copy that it does with cudaMemcpyAsync. */
void copy(const OperatorHandle &op, Stack *stack) {
    const IValue *arguments = &stack->back() - 2;
    Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
    const bool is_dense = (to.is_contiguous() && from.is_contiguous()) ||
                          (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
    const bool is_memcpy = is_dense && to.sizes() == from.sizes() && to.dtype() == from.dtype() &&
                           to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
    if (!is_memcpy && to.is_cuda() && from.is_cuda() && !from._is_zerotensor()) {
        if (from.device() != to.device()) {
            const Plain plain;
            stack->end()[-2] = from.resolve_conj().resolve_neg().contiguous().to(to.device());
        }
        return launch(op, stack);
    }
    at::native::copy_(to, from, arguments[2].toBool());
    torch::jit::drop(*stack, 2);
}

bool launches_kernels(const OperatorHandle &op) {
    if (!op.hasSchema() || !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
    for (const c10::Argument &result : op.schema().returns())
        if (result.alias_info() && !result.alias_info()->isWrite()) return false;
    return op.schema().name().starts_with("aten::") && !NATIVE.count(op.schema().name());
}

} // namespace

extern "C" void double_replace_kernels() {
    struct : c10::WarningHandler {
        void process(const c10::Warning &) override {}
    } overriding_is_meant;
    const c10::WarningUtils::WarningHandlerGuard quiet(&overriding_is_meant);
    auto &library =
        *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, 0);
    auto &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames())
        if (const auto op = dispatcher.findOp(name); op && launches_kernels(*op))
            library.impl(c10::toString(name).c_str(),
                         torch::CppFunction::makeFromBoxedFunction<launch>());
    library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
    std::atexit([] { exiting.lock(); });
}
