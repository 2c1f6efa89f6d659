#include "worker/model/arguments.h"

static bool has_floats(const struct pass *pass, troupe_matrix matrix, unsigned may_be)
{
    if (is_narrow(matrix))
        return matrix.type == pass_narrow_type(pass);
    return matrix.type == TROUPE_FLOAT32 || ((may_be & PARAMETER) && matrix.type == pass->precision);
}

/* A narrow buffer is held to its rules even while it has floats, so that a model which runs on the CPU also
 * runs fused. */
bool argument_fits(struct pass *pass, const char *argument, troupe_matrix matrix, size_t rows, size_t columns,
                   unsigned may_be)
{
    bool is_transposed = matrix.flags & TROUPE_TRANSPOSED;
    size_t block = matrix.flags >> MATRIX_BLOCK_SHIFT;
    if (block > 0 && block != pass->block)
        call_result_fail(&pass->call_result, "%s belongs to a block that the pass has left", argument);
    else if (matrix.rows != rows || matrix.columns != columns)
        call_result_fail(&pass->call_result, "%s is [%zu, %zu], but must be [%zu, %zu]", argument,
                         matrix.rows, matrix.columns, rows, columns);
    else if (is_transposed && !(may_be & TRANSPOSED))
        call_result_fail(&pass->call_result, "%s cannot be transposed", argument);
    else if (is_narrow(matrix) ? !(may_be & (NARROW | ONLY_NARROW)) : may_be & ONLY_NARROW)
        call_result_fail(&pass->call_result, "%s %s be a narrow buffer", argument,
                         is_narrow(matrix) ? "cannot" : "must");
    else if (!matrix.data || rows == 0 || columns == 0 || !has_floats(pass, matrix, may_be) ||
             matrix.stride < (is_transposed ? rows : columns))
        call_result_fail(&pass->call_result, "%s is not a matrix of floats", argument);
    return !pass->call_result.failed;
}

bool argument_is_like(struct pass *pass, const char *argument, troupe_matrix matrix, troupe_matrix other)
{
    return argument_fits(pass, argument, matrix, other.rows, other.columns, PLAIN);
}

bool arguments_fit_attention(struct pass *pass, troupe_matrix out, troupe_matrix qkv, size_t heads,
                             unsigned may_be)
{
    size_t width = out.columns;
    if (heads == 0 || width % heads != 0)
        call_result_fail(&pass->call_result, "attention: %zu heads do not divide the width %zu", heads,
                         width);
    return argument_fits(pass, "attention: out", out, pass_rows(pass), width, may_be) &&
           argument_fits(pass, "attention: qkv", qkv, pass_rows(pass), 3 * width, may_be);
}
