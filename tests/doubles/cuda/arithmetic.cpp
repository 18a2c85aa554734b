/* NCCL's reductions, with the ways in which they differ from alcoll's: each step rounds to the
 * element type, min and max drop NaN, and an integer average wraps before it divides. */
#include <bit>
#include <cmath>
#include <cstring>

#include "clique.h"

namespace doubles {
namespace {

struct Brain {
    uint16_t bits;

    Brain(float value) {
        const auto wide = std::bit_cast<uint32_t>(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <typename T> using Real = std::conditional_t<sizeof(T) == 8, double, float>;

template <typename T> T combine(T a, T b, int op) {
    if constexpr (std::is_integral_v<T>) {
        if (op == ncclMin || op == ncclMax) return (a < b) == (op == ncclMin) ? a : b;
        return op == ncclProd ? uint64_t(a) * uint64_t(b) : uint64_t(a) + uint64_t(b);
    } else {
        const Real<T> x = Real<T>(a), y = Real<T>(b);
        if (op == ncclMin || op == ncclMax)
            return T(op == ncclMin ? std::fmin(x, y) : std::fmax(x, y));
        return T(op == ncclProd ? x * y : x + y);
    }
}

template <typename T>
void reduce_as(char *output, const std::vector<const char *> &sources, size_t first,
               const Label &label) {
    const size_t ranks = sources.size();
    T *totals = reinterpret_cast<T *>(output);
    for (size_t step = 0; step < ranks; ++step) {
        const T *terms = reinterpret_cast<const T *>(sources[(first + step) % ranks]);
        for (size_t index = 0; index < label.count; ++index)
            totals[index] = step ? combine(totals[index], terms[index], label.op) : terms[index];
    }
    if constexpr (std::is_integral_v<T>)
        if (label.op == ncclAvg)
            for (size_t index = 0; index < label.count; ++index) totals[index] /= T(ranks);
}

template <typename T> void premultiply_as(char *data, size_t bytes, const Operation &operation) {
    T factor(0);
    if (operation.label.op == PREMULTIPLIED_SUM)
        std::memcpy(static_cast<void *>(&factor), &operation.scalar, sizeof factor);
    else if (operation.label.op == ncclAvg && !std::is_integral_v<T>)
        factor = T(Real<T>(1.0 / operation.comm->size));
    else
        return;
    T *terms = reinterpret_cast<T *>(data);
    for (size_t index = 0; index < bytes / sizeof(T); ++index)
        terms[index] = combine(terms[index], factor, ncclProd);
}

/* In the order of ncclDataType_t. */
#define BY_TYPE(function)                                                                         \
    {function<int8_t>,   function<uint8_t>,  function<int32_t>, function<uint32_t>,               \
     function<int64_t>,  function<uint64_t>, function<_Float16>, function<float>,                 \
     function<double>,   function<Brain>}

} // namespace

size_t bytes_of(int type) {
    constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    REQUIRE(type >= 0 && type <= ncclBfloat16, "NCCL type %d is unknown or not modelled", type);
    return sizes[type];
}

void premultiply(char *data, size_t bytes, const Operation &operation) {
    constexpr decltype(&premultiply) by_type[] = BY_TYPE(premultiply_as);
    by_type[operation.label.type](data, bytes, operation);
}

void reduce(char *output, const std::vector<const char *> &sources, size_t first,
            const Label &label) {
    constexpr decltype(&reduce) by_type[] = BY_TYPE(reduce_as);
    by_type[label.type](output, sources, first, label);
}

} // namespace doubles
