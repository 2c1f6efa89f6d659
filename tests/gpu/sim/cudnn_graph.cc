/* Runs a cuDNN graph one operation at a time, on tensors of four dimensions. It knows nothing of attention,
 * so the result is right only if the graph is. */
#include "tests/gpu/sim/descriptor.h"
#include "tests/gpu/sim/elements.h"

#include <array>
#include <cmath>
#include <unistd.h>

using sim::descriptor;

namespace
{

using position = std::array<int64_t, 4>;
using shape = std::vector<int64_t>;

const shape &shape_of(const descriptor &tensor)
{
    return tensor.at(CUDNN_ATTR_TENSOR_DIMENSIONS).numbers;
}

cudaDataType type_of(const descriptor &tensor)
{
    int64_t type = tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
    return type == CUDNN_DATA_BFLOAT16 ? CUDA_R_16BF : type == CUDNN_DATA_HALF ? CUDA_R_16F : CUDA_R_32F;
}

int64_t place_in_memory(const descriptor &tensor, position at)
{
    const shape &strides = tensor.at(CUDNN_ATTR_TENSOR_STRIDES).numbers;
    return at[0] * strides.at(0) + at[1] * strides.at(1) + at[2] * strides.at(2) + at[3] * strides.at(3);
}

bool advance(position &at, const shape &sizes)
{
    for (size_t axis = 4; axis-- > 0; at[axis] = 0)
        if (++at[axis] < sizes[axis])
            return true;
    return false;
}

/* A tensor's numbers. A dimension of size 1 is broadcast. */
struct values {
    shape sizes;
    std::vector<float> numbers;

    explicit values(const shape &of = {1, 1, 1, 1}, float start = 0)
        : sizes(of), numbers(static_cast<size_t>(of.at(0) * of.at(1) * of.at(2) * of.at(3)), start)
    {
    }

    float &operator[](position at)
    {
        int64_t place = 0;
        for (size_t axis = 0; axis < 4; axis++)
            place = place * sizes[axis] + (sizes[axis] > 1 ? at[axis] : 0);
        return numbers[static_cast<size_t>(place)];
    }
};

float apply(int64_t mode, float x, float b, float t, int64_t index)
{
    switch (mode) {
    case CUDNN_POINTWISE_ADD:
        return x + b;
    case CUDNN_POINTWISE_SUB:
        return x - b;
    case CUDNN_POINTWISE_MUL:
        return x * b;
    case CUDNN_POINTWISE_DIV:
        return x / b;
    case CUDNN_POINTWISE_EXP:
        return expf(x);
    case CUDNN_POINTWISE_LOG:
        return logf(x);
    case CUDNN_POINTWISE_CMP_GE:
        return x >= b;
    case CUDNN_POINTWISE_BINARY_SELECT:
        return t != 0 ? x : b;
    case CUDNN_POINTWISE_GEN_INDEX:
        return static_cast<float>(index);
    case CUDNN_POINTWISE_IDENTITY: /* see uses_atomics: the last bits then differ from run to run */
        return x * (1 + 0x1p-18F * static_cast<float>(getpid() % 61));
    default:
        sim::die("cuDNN's pointwise mode %ld is not simulated", mode);
    }
}

struct execution {
    std::map<int64_t, void *> pointers; /* by uid */
    std::map<int64_t, values> known;
    cudaDataType factors = CUDA_R_32F; /* the tensor cores take both factors in the inputs' type */

    /* Before the call returns, since a tensor that is passed by value lies in host memory. */
    bool accept(const descriptor &tensor)
    {
        int64_t uid = tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
        void *pointer = pointers[uid];
        if (tensor.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL) || !pointer)
            return tensor.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL);
        if (tensor.number(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {
            known[uid][{}] = sim::read(pointer, type_of(tensor), 0);
            return true;
        }

        const shape &sizes = shape_of(tensor);
        int64_t last =
            place_in_memory(tensor, {sizes.at(0) - 1, sizes.at(1) - 1, sizes.at(2) - 1, sizes.at(3) - 1});
        sim::require_device(pointer, static_cast<size_t>(last + 1) * sim::size_of(type_of(tensor)),
                            "cuDNN's tensor");
        factors = type_of(tensor) == CUDA_R_32F ? factors : type_of(tensor);
        return reinterpret_cast<intptr_t>(pointer) % tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0;
    }

    /* An input that the operation lacks is 0. */
    values &input(const descriptor &operation, int name)
    {
        if (!operation.attributes.count(name))
            return known[-1];
        const descriptor &tensor = operation.part(name);
        int64_t uid = tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
        if (known.count(uid))
            return known[uid];

        values &loaded = known[uid] = values(shape_of(tensor));
        position at = {};
        do
            loaded[at] = sim::read(pointers[uid], type_of(tensor), place_in_memory(tensor, at));
        while (advance(at, loaded.sizes));
        return loaded;
    }

    template <class Formula> void produce(const descriptor &tensor, Formula formula)
    {
        int64_t uid = tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
        values &result = known[uid] = values(shape_of(tensor));
        void *memory = pointers[uid];
        position at = {};
        do {
            result[at] = formula(at);
            if (memory)
                sim::write(memory, type_of(tensor), place_in_memory(tensor, at), result[at]);
        } while (advance(at, result.sizes));
    }

    void pointwise(const descriptor &operation)
    {
        const descriptor &how = operation.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
        int64_t mode = how.number(CUDNN_ATTR_POINTWISE_MODE), axis = how.number(CUDNN_ATTR_POINTWISE_AXIS);
        values &x = input(operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC),
               &b = input(operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC),
               &t = input(operation, CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
        produce(operation.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), [&](position at) {
            return apply(mode, x[at], b[at], t[at], at.at(static_cast<size_t>(axis)));
        });
    }

    void matmul(const descriptor &operation)
    {
        values &a = input(operation, CUDNN_ATTR_OPERATION_MATMUL_ADESC),
               &b = input(operation, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
        produce(operation.part(CUDNN_ATTR_OPERATION_MATMUL_CDESC), [&](position at) {
            float sum = 0;
            for (int64_t k = 0; k < a.sizes[3]; k++)
                sum += sim::round_to(factors, a[{at[0], at[1], at[2], k}]) *
                       sim::round_to(factors, b[{at[0], at[1], k, at[3]}]);
            return sum;
        });
    }

    void reduce(const descriptor &operation)
    {
        bool is_sum =
            operation.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC).number(CUDNN_ATTR_REDUCTION_OPERATOR) ==
            CUDNN_REDUCE_TENSOR_ADD;
        const descriptor &out = operation.part(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
        values &x = input(operation, CUDNN_ATTR_OPERATION_REDUCTION_XDESC),
               totals(shape_of(out), is_sum ? 0 : -INFINITY);
        position from = {};
        do
            totals[from] = is_sum ? totals[from] + x[from] : fmaxf(totals[from], x[from]);
        while (advance(from, x.sizes));
        produce(out, [&](position at) { return totals[at]; });
    }

    /* In attention's graphs, every reshape is a view with the last two strides swapped. */
    void reshape(const descriptor &operation)
    {
        values &x = input(operation, CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
        produce(operation.part(CUDNN_ATTR_OPERATION_RESHAPE_YDESC), [&](position at) {
            return x[{at[0], at[1], at[3], at[2]}];
        });
    }

    void run(const descriptor &operation)
    {
        if (operation.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
            pointwise(operation);
        else if (operation.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            matmul(operation);
        else if (operation.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            reduce(operation);
        else
            reshape(operation);
    }
};

} // namespace

bool sim::uses_atomics(const descriptor &graph)
{
    const descriptor &last = *graph.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).parts.back();
    return last.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR &&
           last.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR).number(CUDNN_ATTR_POINTWISE_MODE) ==
               CUDNN_POINTWISE_IDENTITY;
}

/* The real forward pass is one kernel. The backward pass, with its five products, has one before the main
 * kernel and one after it. */
cudnnStatus_t sim::run_graph(const descriptor &graph, const descriptor &pack, cudaStream_t stream)
{
    auto job = std::make_shared<execution>();
    const auto &uids = pack.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS).numbers,
               &pointers = pack.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).numbers;
    for (size_t i = 0; i < uids.size(); i++)
        job->pointers[uids[i]] = reinterpret_cast<void *>(pointers.at(i));

    auto operations = graph.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).parts;
    int products = 0;
    for (const auto &operation : operations) {
        products += operation->type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR;
        for (const auto &[name, attribute] : operation->attributes)
            for (const auto &part : attribute.parts)
                if (part->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR && !job->accept(*part))
                    return CUDNN_STATUS_BAD_PARAM;
    }

    for (int i = 0; products > 2 && i < 2; i++)
        enqueue(stream, [] { return true; });
    enqueue(stream, [job, operations] {
        for (const auto &operation : operations)
            job->run(*operation);
        return true;
    });
    return CUDNN_STATUS_SUCCESS;
}
