/* Products with an epilogue, from cuBLASLt. Where it has no algorithm, cuBLAS multiplies and a kernel of ours
 * follows. Both libraries are column-major, so they are asked for cᵀ = bᵀ aᵀ. */
#include "worker/device/cuda/fusion.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

/* Tensor cores want 16 bytes, for every pointer and stride and for the length of every row in memory. */
enum { ALIGNMENT = 16, ALIGNED_ELEMENTS = 8 };

/* cuBLASLt's matrices, where D = A B + C. */
enum operand { A, B, C, D, OPERANDS };

/* All that the choice of an algorithm depends on. It has no padding, so it can be compared as bytes. */
struct product_key {
    troupe_matrix operands[OPERANDS]; /* with no data */
    size_t epilogue, extra_stride;
};

struct product_plan {
    struct product_key key;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[OPERANDS];
    cublasLtMatmulAlgo_t algorithm;
    bool has_algorithm;
};

static bool is_transposed(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_TRANSPOSED;
}

static bool is_aligned(troupe_matrix matrix)
{
    return (uintptr_t)matrix.data % ALIGNMENT == 0 && matrix.stride * type_size(matrix.type) % ALIGNMENT == 0;
}

static bool has_gelu(const struct product *product)
{
    return product->epilogue == EPILOGUE_BIAS_GELU || product->epilogue == EPILOGUE_GELU_BACKWARD;
}

static troupe_matrix addend_of(const struct product *product)
{
    return product->epilogue == EPILOGUE_BIAS_RESIDUAL ? product->extra : product->c;
}

/* Planning */

static struct product_key key_of(const struct product *product)
{
    struct product_key key = {{product->b, product->a, addend_of(product), product->c},
                              product->epilogue,
                              has_gelu(product) ? product->extra.stride : 0};
    for (size_t i = 0; i < OPERANDS; i++) {
        key.operands[i].data = NULL;
        key.operands[i].flags &= TROUPE_TRANSPOSED;
    }
    return key;
}

#define SET_OPERATION(cuda, plan, name, value) \
    cuda_check_blas(cuda, cublasLtMatmulDescSetAttribute((plan)->operation, name, &(value), sizeof(value)), \
                    "describe a product")

/* They change from call to call, and the heuristic also reads their alignment. */
static void set_pointers(struct cuda *cuda, struct product_plan *plan, const struct product *product)
{
    if (product->bias.data)
        SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product->bias.data);
    if (has_gelu(product))
        SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, product->extra.data);
}

static void describe_operation(struct cuda *cuda, struct product_plan *plan, const struct product *product)
{
    static const uint32_t epilogues[] = {
        [EPILOGUE_NONE] = CUBLASLT_EPILOGUE_DEFAULT,
        [EPILOGUE_BIAS] = CUBLASLT_EPILOGUE_BIAS,
        [EPILOGUE_BIAS_RESIDUAL] = CUBLASLT_EPILOGUE_BIAS,
        [EPILOGUE_BIAS_GELU] = CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        [EPILOGUE_GELU_BACKWARD] = CUBLASLT_EPILOGUE_DGELU,
    };
    if (!cuda_check_blas(cuda, cublasLtMatmulDescCreate(&plan->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
                         "describe a product"))
        return;

    int32_t first = cuda_operation_of(product->b), second = cuda_operation_of(product->a);
    int64_t extra_stride = (int64_t)product->extra.stride;
    SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_TRANSA, first);
    SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_TRANSB, second);
    SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogues[product->epilogue]);
    if (has_gelu(product))
        SET_OPERATION(cuda, plan, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, extra_stride);
    set_pointers(cuda, plan, product);
}

static void describe_layouts(struct cuda *cuda, struct product_plan *plan)
{
    for (size_t i = 0; i < OPERANDS; i++) {
        troupe_matrix stored = plan->key.operands[i];
        if (is_transposed(stored))
            stored = troupe_transposed(stored);
        cuda_check_blas(cuda,
                        cublasLtMatrixLayoutCreate(&plan->layouts[i], cuda_type_of(stored), stored.columns,
                                                   stored.rows, (int64_t)stored.stride),
                        "describe a matrix");
    }
}

#define SET_PREFERENCE(cuda, preference, name, value) \
    cuda_check_blas(cuda, cublasLtMatmulPreferenceSetAttribute(preference, name, &(value), sizeof(value)), \
                    "choose an algorithm")

/* A long sum may be split. Its parts must then be added in fp32, which two of the schemes do only if the
 * result is fp32. */
static void state_preferences(struct cuda *cuda, cublasLtMatmulPreference_t preference, uint32_t result_type)
{
    uint64_t workspace_bytes = BLAS_WORKSPACE_BYTES;
    uint32_t alignment = ALIGNMENT, schemes = result_type == TROUPE_FLOAT32
                                                  ? CUBLASLT_REDUCTION_SCHEME_MASK
                                                  : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment);
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment);
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment);
    SET_PREFERENCE(cuda, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment);
}

static void give_up(struct fusion *fusion, struct product_plan *plan)
{
    const troupe_matrix *operands = plan->key.operands;
    char shape[128];
    snprintf(shape, sizeof shape, "the product of [%zu, %zu] and [%zu, %zu]", operands[B].rows,
             operands[B].columns, operands[A].rows, operands[A].columns);
    fusion_note_fallback(fusion, shape,
                         plan->key.epilogue == EPILOGUE_NONE ? "cuBLASLt has no algorithm for it"
                                                             : "cuBLASLt has no algorithm with its epilogue");
    plan->has_algorithm = false;
}

/* By the heuristic and not by timing, so that every worker makes the same choice. */
static void choose_algorithm(struct cuda *cuda, struct product_plan *plan)
{
    cublasLtMatmulPreference_t preference;
    if (cuda->status != STATUS_OK ||
        !cuda_check_blas(cuda, cublasLtMatmulPreferenceCreate(&preference), "choose an algorithm"))
        return;
    state_preferences(cuda, preference, plan->key.operands[D].type);

    int count = 0;
    cublasLtMatmulHeuristicResult_t best = {0};
    cublasStatus_t result = cublasLtMatmulAlgoGetHeuristic(
        cuda->fusion->blas, plan->operation, plan->layouts[A], plan->layouts[B], plan->layouts[C],
        plan->layouts[D], preference, 1, &best, &count);
    cublasLtMatmulPreferenceDestroy(preference);
    plan->algorithm = best.algo;
    plan->has_algorithm = result == CUBLAS_STATUS_SUCCESS && count > 0 && best.state == CUBLAS_STATUS_SUCCESS;
    if (!plan->has_algorithm)
        give_up(cuda->fusion, plan);
}

/* A model has a few dozen shapes, so a search costs far less than a launch. */
static struct product_plan *plan_for(struct cuda *cuda, const struct product *product)
{
    struct fusion *fusion = cuda->fusion;
    struct product_key key = key_of(product);
    for (size_t i = 0; i < fusion->product_plan_count; i++)
        if (memcmp(&fusion->product_plans[i].key, &key, sizeof key) == 0)
            return &fusion->product_plans[i];

    struct product_plan *plan = APPEND(fusion->product_plans, fusion->product_plan_count);
    plan->key = key;
    describe_operation(cuda, plan, product);
    describe_layouts(cuda, plan);
    choose_algorithm(cuda, plan);
    return plan;
}

void product_plans_free(struct fusion *fusion)
{
    for (size_t i = 0; i < fusion->product_plan_count; i++) {
        const struct product_plan *plan = &fusion->product_plans[i];
        if (plan->operation)
            cublasLtMatmulDescDestroy(plan->operation);
        for (size_t operand = 0; operand < OPERANDS; operand++)
            if (plan->layouts[operand])
                cublasLtMatrixLayoutDestroy(plan->layouts[operand]);
    }
    free(fusion->product_plans);
}

/* Multiplying */

/* Returns whether cuBLASLt has taken it. */
static bool try_blas_lt(struct cuda *cuda, const struct product *product)
{
    if (!is_aligned(product->c) || !is_aligned(product->a) || !is_aligned(product->b) ||
        !is_aligned(product->extra) || (uintptr_t)product->bias.data % ALIGNMENT != 0)
        return false;
    struct product_plan *plan = plan_for(cuda, product);
    if (!plan->has_algorithm)
        return false;

    float one = 1, keep = product->epilogue == EPILOGUE_BIAS_RESIDUAL || product->c.flags & TROUPE_ACCUMULATE;
    set_pointers(cuda, plan, product);
    cublasStatus_t result = cublasLtMatmul(
        cuda->fusion->blas, plan->operation, &one, product->b.data, plan->layouts[A], product->a.data,
        plan->layouts[B], &keep, addend_of(product).data, plan->layouts[C], product->c.data, plan->layouts[D],
        &plan->algorithm, cuda->blas_workspace, BLAS_WORKSPACE_BYTES, cuda->compute);
    if (result == CUBLAS_STATUS_NOT_SUPPORTED) /* the heuristic's choice is no promise */
        give_up(cuda->fusion, plan);
    else
        cuda_check_blas(cuda, result, "multiply matrices");
    return plan->has_algorithm;
}

static void multiply_whole(struct cuda *cuda, const struct product *product)
{
    if (cuda->status != STATUS_OK || try_blas_lt(cuda, product))
        return;

    cuda_matmul(&cuda->device, product->c, product->a, product->b);
    if (product->epilogue != EPILOGUE_NONE && cuda->status == STATUS_OK)
        cuda_check(cuda, launch_epilogue(cuda->launcher, product), "finish a product");
}

static troupe_matrix columns_of(troupe_matrix matrix, size_t first, size_t count)
{
    matrix.data =
        (char *)matrix.data + first * (is_transposed(matrix) ? matrix.stride : 1) * type_size(matrix.type);
    matrix.columns = count;
    return matrix;
}

static troupe_matrix rows_of(troupe_matrix matrix, size_t first, size_t count)
{
    return troupe_transposed(columns_of(troupe_transposed(matrix), first, count));
}

/* How much of a dimension to multiply apart. One that is short gains nothing from tensor cores. */
static size_t remainder_of(size_t length, bool runs_along_memory)
{
    return runs_along_memory && length > 4 * (size_t)ALIGNED_ELEMENTS ? length % ALIGNED_ELEMENTS : 0;
}

/* A vocabulary of 50,257 would keep its three products off the fast kernels, whatever the strides. So its
 * last entry gets a small product of its own. */
static void multiply_in_parts(struct cuda *cuda, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    size_t columns = remainder_of(c.columns, true), rows = remainder_of(c.rows, is_transposed(a)),
           terms = remainder_of(a.columns, !is_transposed(a) || is_transposed(b));
    if (columns > 0) {
        size_t most = c.columns - columns;
        multiply_in_parts(cuda, columns_of(c, most, columns), a, columns_of(b, most, columns));
        multiply_in_parts(cuda, columns_of(c, 0, most), a, columns_of(b, 0, most));
    } else if (rows > 0) {
        size_t most = c.rows - rows;
        multiply_in_parts(cuda, rows_of(c, most, rows), rows_of(a, most, rows), b);
        multiply_in_parts(cuda, rows_of(c, 0, most), rows_of(a, 0, most), b);
    } else if (terms > 0) {
        size_t most = a.columns - terms; /* the small part is the one that is rounded twice */
        multiply_in_parts(cuda, c, columns_of(a, most, terms), rows_of(b, most, terms));
        c.flags |= TROUPE_ACCUMULATE;
        multiply_in_parts(cuda, c, columns_of(a, 0, most), rows_of(b, 0, most));
    } else {
        multiply_whole(cuda, &(struct product){c, a, b, .epilogue = EPILOGUE_NONE});
    }
}

void fused_multiply(struct device *device, const struct product *product)
{
    struct cuda *cuda = cuda_of(device);
    struct product ready = *product;
    ready.a = cuda_rounded(cuda, WORKSPACE_FIRST, product->a);
    ready.b = cuda_rounded(cuda, WORKSPACE_SECOND, product->b);

    if (ready.epilogue == EPILOGUE_BIAS_RESIDUAL) { /* cuBLASLt's bias has the type of the result */
        ready.bias = cuda_workspace(cuda, WORKSPACE_BIAS, 1, product->bias.columns, TROUPE_FLOAT32);
        if (cuda->status == STATUS_OK)
            cuda_check(cuda, launch_convert(cuda->launcher, ready.bias, product->bias), "widen a bias");
    }
    if (ready.epilogue == EPILOGUE_NONE)
        multiply_in_parts(cuda, ready.c, ready.a, ready.b);
    else
        multiply_whole(cuda, &ready);
}
