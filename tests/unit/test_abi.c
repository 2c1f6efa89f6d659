/* The layout that released plugins were built for. A field may be added at a struct's end, and never moved.
 */
#include "tests/unit/unit.h"

#include <troupe/actor.h>
#include <troupe/callback.h>
#include <troupe/model.h>

/* Each of the fields is a pointer, and they follow one another from the struct's start. */
#define ASSERT_SLOTS(...) \
    do { \
        const size_t offsets[] = {__VA_ARGS__}; \
        for (size_t i = 0; i < COUNT_OF(offsets); i++) \
            assert_int_equal(offsets[i], i * sizeof(void *)); \
    } while (0)

#define ASSERT_AT(type, field, offset) assert_int_equal(offsetof(type, field), offset)

TEST(tables_of_functions_keep_their_order)
{
#define F(field) offsetof(troupe_request_api, field)
    ASSERT_SLOTS(F(reply), F(cluster));
#undef F
#define F(field) offsetof(troupe_cluster_api, field)
    ASSERT_SLOTS(F(error), F(disconnect), F(spawn), F(reserve), F(find), F(kill), F(invoke), F(interrupt),
                 F(get), F(wait_any), F(release), F(submit), F(wait), F(events), F(figure));
#undef F
#define F(field) offsetof(troupe_blueprint_api, field)
    ASSERT_SLOTS(F(samples), F(parameter), F(buffer), F(cpu_only), F(alias), F(croppable), F(ignored),
                 F(file), F(narrow_buffer), F(block));
#undef F
#define F(field) offsetof(troupe_pass_api, field)
    ASSERT_SLOTS(F(inputs), F(targets), F(buffer), F(parameter), F(gradient), F(gradient_done), F(matmul),
                 F(add_bias), F(relu_backward), F(sum_rows), F(cross_entropy), F(squared_error), F(copy),
                 F(embed), F(embed_backward), F(layer_norm), F(layer_norm_backward), F(gelu),
                 F(gelu_backward), F(attention), F(attention_backward), F(linear), F(linear_backward),
                 F(norm), F(norm_backward), F(flash_attention), F(flash_attention_backward));
#undef F
#define F(field) offsetof(troupe_options_api, field)
    ASSERT_SLOTS(F(integer), F(integers), F(number), F(boolean), F(text), F(choice), F(refuse), F(file),
                 F(tensor_state));
#undef F
#define F(field) offsetof(troupe_trainer_api, field)
    ASSERT_SLOTS(F(rank), F(world_size), F(epoch), F(step), F(loss), F(peak_memory), F(log), F(request_stop),
                 F(samples), F(metric), F(learning_rate), F(tensor_name), F(tensor_size), F(tensor_shape),
                 F(read_parameter), F(set_learning_rate), F(request_checkpoint), F(all_reduce), F(broadcast),
                 F(barrier), F(read_gradient), F(save_state), F(write_file), F(append_file), F(save_weights),
                 F(write_parameter), F(tensor_is_frozen), F(gradient_norm), F(gpu_stream), F(parameter_slice),
                 F(gradient_slice), F(lerp), F(state_parts), F(swap_tensor_state), F(read_tensor_state),
                 F(save_tensor_state));
#undef F
}

TEST(structs_keep_their_offsets)
{
    ASSERT_AT(troupe_plugin, abi_major, 0);
    ASSERT_AT(troupe_plugin, abi_minor, 2);
    ASSERT_AT(troupe_plugin, size, 4);
    ASSERT_AT(troupe_plugin, kind, 8);
    ASSERT_AT(troupe_plugin, name, 16);
    ASSERT_AT(troupe_plugin, hooks, 24);
    ASSERT_AT(troupe_plugin, hook_count, 32);
    ASSERT_AT(troupe_plugin, payload_size, 36);
    ASSERT_AT(troupe_hook, name, 0);
    ASSERT_AT(troupe_hook, signature, 8);
    ASSERT_AT(troupe_hook, function, 16);
    ASSERT_AT(troupe_outputs, losses, 0);
    ASSERT_AT(troupe_outputs, count, 8);
    ASSERT_AT(troupe_trainer, call, 0);
    ASSERT_AT(troupe_trainer, api, 8);
    ASSERT_AT(troupe_options, call, 0);
    ASSERT_AT(troupe_options, api, 8);
    ASSERT_AT(troupe_pass, call, 0);
    ASSERT_AT(troupe_pass, api, 8);
    ASSERT_AT(troupe_blueprint, call, 0);
    ASSERT_AT(troupe_blueprint, api, 8);
    ASSERT_AT(troupe_request, call, 0);
    ASSERT_AT(troupe_request, api, 8);
    ASSERT_AT(troupe_request, argument, 16);
    ASSERT_AT(troupe_request, size, 24);
    ASSERT_AT(troupe_matrix, data, 0);
    ASSERT_AT(troupe_matrix, rows, 8);
    ASSERT_AT(troupe_matrix, columns, 16);
    ASSERT_AT(troupe_matrix, stride, 24);
    ASSERT_AT(troupe_slice, data, 0);
    ASSERT_AT(troupe_slice, first, 8);
    ASSERT_AT(troupe_slice, count, 16);
    ASSERT_AT(troupe_slice, type, 24);
    ASSERT_AT(troupe_slice, scale, 28);
    ASSERT_AT(troupe_state_part, name, 0);
    ASSERT_AT(troupe_state_part, weights, 8);
    ASSERT_AT(troupe_state_part, state, 40);
    assert_int_equal(sizeof(troupe_state_part), 48);
    ASSERT_AT(troupe_layer, weight, 0);
    ASSERT_AT(troupe_layer, bias, 4);
    ASSERT_AT(troupe_actor_spec, plugin, 0);
    ASSERT_AT(troupe_actor_spec, options, 8);
    ASSERT_AT(troupe_actor_spec, name, 16);
    ASSERT_AT(troupe_actor_spec, labels, 24);
    ASSERT_AT(troupe_actor_spec, cpus, 32);
    ASSERT_AT(troupe_actor_spec, gpus, 36);
    ASSERT_AT(troupe_actor_spec, max_restarts, 40);
    ASSERT_AT(troupe_actor_spec, group, 44);
    ASSERT_AT(troupe_actor_spec, is_detached, 48);
    ASSERT_AT(troupe_group_spec, seats, 0);
    ASSERT_AT(troupe_group_spec, cpus, 4);
    ASSERT_AT(troupe_group_spec, gpus, 8);
    ASSERT_AT(troupe_group_spec, placement, 16);
    ASSERT_AT(troupe_group_spec, labels, 24);
    ASSERT_AT(troupe_group_spec, is_detached, 32);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tables_of_functions_keep_their_order),
        cmocka_unit_test(structs_keep_their_offsets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
