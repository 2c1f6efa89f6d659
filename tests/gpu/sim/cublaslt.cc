/* cuBLASLt's products and the epilogues that the module uses, held to cublasLt.h and to the manual's table of
 * types for cublasLtMatmul. */
#include "tests/gpu/sim/elements.h"

#include <cublasLt.h>

#include <cmath>
#include <cstring>

struct cublasLtContext {
};

namespace
{

/* The fast kernels need this much, of pointers, strides, and the height of each matrix in memory. */
constexpr size_t FAST_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256;

struct layout {
    cudaDataType type;
    int64_t rows, columns, leading;
};

struct operation {
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    void *bias = nullptr, *auxiliary = nullptr;
    int64_t auxiliary_leading = 0;

    bool has(uint32_t part) const
    {
        return (epilogue & part) == part;
    }
};

struct preference {
    uint64_t workspace_bytes = 0;
    uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_MASK, alignments[4] = {256, 256, 256, 256};
};

/* What the heuristic hands out. It assumes all that the preferences let it. */
struct algorithm {
    uint64_t fingerprint, workspace_bytes;
    uint32_t alignments[4];
    uint32_t launches;
};
static_assert(sizeof(algorithm) <= sizeof(cublasLtMatmulAlgo_t), "it travels in one");

/* D = A B + C */
struct problem {
    operation how;
    sim::operand a, b, c, d;

    uint64_t fingerprint() const
    {
        uint64_t hash = how.epilogue + 1000 * static_cast<uint64_t>(how.auxiliary_leading);
        for (const sim::operand &matrix : {a, b, c, d})
            for (int64_t fact : {matrix.rows, matrix.columns, matrix.leading,
                                 int64_t{2} * matrix.type + matrix.is_transposed})
                hash = hash * 1000003 + static_cast<uint64_t>(fact);
        return hash;
    }
};

template <class Ours, class Handle> Ours &as(Handle handle)
{
    return *reinterpret_cast<Ours *>(handle);
}

template <class Handle, class Ours> cublasStatus_t create(Handle *out, const Ours &value)
{
    *out = reinterpret_cast<Handle>(new Ours(value));
    return CUBLAS_STATUS_SUCCESS;
}

template <class Ours, class Handle> cublasStatus_t destroy(Handle handle)
{
    delete &as<Ours>(handle);
    return CUBLAS_STATUS_SUCCESS;
}

template <class Field> cublasStatus_t assign(Field &field, const void *value, size_t bytes)
{
    if (bytes != sizeof field)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

sim::operand operand_of(const void *data, cublasLtMatrixLayout_t handle, int32_t transposition = CUBLAS_OP_N)
{
    const auto &stored = as<layout>(handle);
    bool is_transposed = transposition != CUBLAS_OP_N;
    return {data,
            stored.type,
            is_transposed,
            is_transposed ? stored.columns : stored.rows,
            is_transposed ? stored.rows : stored.columns,
            stored.leading,
            0};
}

bool is_multiple(const void *pointer, size_t alignment)
{
    return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

cublasStatus_t check(const problem &p)
{
    bool has_auxiliary = p.how.has(CUBLASLT_EPILOGUE_GELU_AUX) || p.how.has(CUBLASLT_EPILOGUE_DGELU);
    if (p.a.rows != p.d.rows || p.a.columns != p.b.rows || p.b.columns != p.d.columns ||
        p.c.rows != p.d.rows || p.c.columns != p.d.columns ||
        (p.how.has(CUBLASLT_EPILOGUE_BIAS) && !p.how.bias) ||
        (has_auxiliary &&
         (!p.how.auxiliary || p.how.auxiliary_leading % 8 != 0 || p.how.auxiliary_leading < p.d.rows)))
        return CUBLAS_STATUS_INVALID_VALUE;

    bool has_types =
        p.a.type == p.b.type && p.c.type == p.d.type && (p.d.type == p.a.type || p.d.type == CUDA_R_32F);
    bool is_aligned = is_multiple(p.how.bias, FAST_ALIGNMENT) && is_multiple(p.how.auxiliary, FAST_ALIGNMENT);
    return has_types && is_aligned ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

/* The real library has slow kernels for the others. Here a large one is a mistake. */
void require_fast(const problem &p)
{
    constexpr int64_t LARGE = 128;
    for (const sim::operand &matrix : {p.a, p.b, p.d}) {
        auto height = static_cast<size_t>(matrix.is_transposed ? matrix.columns : matrix.rows);
        if (p.d.rows > LARGE && p.d.columns > LARGE && p.a.columns > LARGE &&
            p.how.epilogue == CUBLASLT_EPILOGUE_DEFAULT &&
            (height | static_cast<size_t>(matrix.leading)) * sim::size_of(matrix.type) % FAST_ALIGNMENT != 0)
            sim::die("a large product is not aligned for the tensor cores");
    }
}

double gelu(double x, bool slope)
{
    double scale = std::sqrt(2 / M_PI), tangent = std::tanh(scale * (x + 0.044715 * x * x * x));
    return slope ? (1 + tangent + x * (1 - tangent * tangent) * scale * (1 + 3 * 0.044715 * x * x)) / 2
                 : x * (1 + tangent) / 2;
}

/* The bias and the auxiliary matrix have D's type. */
void run(const problem &p, const sim::operand &auxiliary, float alpha, float beta)
{
    for (int64_t j = 0; j < p.d.columns; j++) {
        for (int64_t i = 0; i < p.d.rows; i++) {
            double value =
                alpha * sim::dot(p.a, p.b, CUDA_R_32F, 0, i, j) + (beta == 0 ? 0 : beta * p.c.at(0, i, j));
            if (p.how.has(CUBLASLT_EPILOGUE_BIAS))
                value += sim::read(p.how.bias, p.d.type, i);
            if (p.how.has(CUBLASLT_EPILOGUE_GELU_AUX)) {
                auxiliary.set(0, i, j, value);
                value = gelu(value, false);
            }
            if (p.how.has(CUBLASLT_EPILOGUE_DGELU))
                value *= gelu(auxiliary.at(0, i, j), true);
            p.d.set(0, i, j, value);
        }
    }
}

bool suits(const algorithm &chosen, const problem &p, const void *workspace, size_t workspace_bytes)
{
    const sim::operand *matrices[] = {&p.a, &p.b, &p.c, &p.d};
    for (size_t i = 0; i < 4; i++)
        if (!matrices[i]->is_valid(1) || !is_multiple(matrices[i]->data, chosen.alignments[i]))
            return false;
    sim::require_device(workspace, workspace_bytes, "cuBLASLt's workspace");
    return chosen.fingerprint == p.fingerprint() && chosen.workspace_bytes <= workspace_bytes &&
           is_multiple(workspace, WORKSPACE_ALIGNMENT) &&
           (p.c.data != p.d.data || p.c.leading == p.d.leading);
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    return create(lightHandle, cublasLtContext{});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    return destroy<cublasLtContext>(lightHandle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld)
{
    return create(matLayout, layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout)
{
    return destroy<layout>(matLayout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType)
{
    if (computeType != CUBLAS_COMPUTE_32F || scaleType != CUDA_R_32F)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return create(matmulDesc, operation{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc)
{
    return destroy<operation>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    auto &how = as<operation>(matmulDesc);
    switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
        return assign(how.transpose_a, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return assign(how.transpose_b, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return assign(how.epilogue, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return assign(how.bias, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
        return assign(how.auxiliary, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
        return assign(how.auxiliary_leading, buf, sizeInBytes);
    default:
        sim::die("cuBLASLt's attribute %d is not simulated", attr);
    }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref)
{
    return create(pref, preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref)
{
    return destroy<preference>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    auto &wishes = as<preference>(pref);
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return assign(wishes.workspace_bytes, buf, sizeInBytes);
    if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return assign(wishes.schemes, buf, sizeInBytes);
    if (attr < CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES ||
        attr > CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
        sim::die("cuBLASLt's preference %d is not simulated", attr);
    return assign(wishes.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf, sizeInBytes);
}

/* Only a GPU knows when the real one splits a sum, which takes a second launch. This one does whenever the
 * sum is twice as long as the result is high and wide, as for every weight's gradient. */
cublasStatus_t
cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
                               cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                               cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                               cublasLtMatmulPreference_t preference, int /*requestedAlgoCount*/,
                               cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount)
{
    const auto &how = as<operation>(operationDesc);
    const auto &wishes = as<::preference>(preference);
    problem p = {how, operand_of(nullptr, Adesc, how.transpose_a),
                 operand_of(nullptr, Bdesc, how.transpose_b), operand_of(nullptr, Cdesc),
                 operand_of(nullptr, Ddesc)};
    *returnAlgoCount = 0;
    cublasStatus_t result = check(p);
    if (result != CUBLAS_STATUS_SUCCESS || sim::setting("SIM_NO_ALGORITHMS", 0) == 1)
        return result == CUBLAS_STATUS_SUCCESS ? CUBLAS_STATUS_NOT_SUPPORTED : result;
    require_fast(p);

    bool splits = p.a.columns >= 2 * p.d.rows && p.a.columns >= 2 * p.d.columns;
    algorithm chosen = {p.fingerprint(), wishes.workspace_bytes, {}, splits ? 2U : 1U};
    memcpy(chosen.alignments, wishes.alignments, sizeof chosen.alignments);
    heuristicResultsArray[0] = {};
    heuristicResultsArray[0].workspaceSize = chosen.workspace_bytes;
    memcpy(&heuristicResultsArray[0].algo, &chosen, sizeof chosen);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspaceSizeInBytes,
                              cudaStream_t stream)
{
    if (sim::begin_call() != cudaSuccess)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    if (sim::setting("SIM_NO_ALGORITHMS", 0))
        return CUBLAS_STATUS_NOT_SUPPORTED;

    const auto &how = as<operation>(computeDesc);
    problem p = {how, operand_of(A, Adesc, how.transpose_a), operand_of(B, Bdesc, how.transpose_b),
                 operand_of(C, Cdesc), operand_of(D, Ddesc)};
    sim::operand auxiliary = {how.auxiliary,         p.d.type, false, p.d.rows, p.d.columns,
                              how.auxiliary_leading, 0};
    algorithm chosen;
    memcpy(&chosen, algo, sizeof chosen);
    if (cublasStatus_t result = check(p); result != CUBLAS_STATUS_SUCCESS)
        return result;
    if (!suits(chosen, p, workspace, workspaceSizeInBytes) || (how.auxiliary && !auxiliary.is_valid(1)))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (how.bias)
        sim::require_device(how.bias, static_cast<size_t>(p.d.rows) * sim::size_of(p.d.type),
                            "cuBLASLt's bias");

    for (uint32_t i = 1; i < chosen.launches; i++)
        sim::enqueue(stream, [] { return true; });
    sim::enqueue(stream,
                 [=, scale = *static_cast<const float *>(alpha), keep = *static_cast<const float *>(beta)] {
                     run(p, auxiliary, scale, keep);
                     return true;
                 });
    return CUBLAS_STATUS_SUCCESS;
}
