/* cuDNN's backend API, in which everything is a descriptor with numbered attributes. */
#pragma once

#include "tests/gpu/sim/sim.h"

#pragma GCC visibility push(default) /* the frontend finds these functions with dlsym */
#include <cudnn_graph.h>
#pragma GCC visibility pop

#include <map>
#include <memory>
#include <vector>

namespace sim
{

struct descriptor {
    cudnnBackendDescriptorType_t type;

    /* An attribute is either numbers or other descriptors. Those are copied, as the real library does. */
    struct attribute {
        std::vector<int64_t> numbers; /* each in the first bytes of its slot */
        std::vector<std::shared_ptr<const descriptor>> parts;
    };
    std::map<int, attribute> attributes;

    const attribute &at(int name) const
    {
        auto found = attributes.find(name);
        if (found == attributes.end())
            die("cuDNN's descriptor of type %d lacks the attribute %d", type, name);
        return found->second;
    }

    const descriptor &part(int name) const
    {
        return *at(name).parts.at(0);
    }

    /* 0 if it is not set. */
    int64_t number(int name) const
    {
        return attributes.count(name) ? at(name).numbers.at(0) : 0;
    }
};

/* cudnn_graph.cc */

/* Whether the graph sums the queries' gradient in fp32 and converts it afterwards. The real kernels do that
 * with atomic adds. */
bool uses_atomics(const descriptor &graph);

/* Checks the pointers of the variant pack, and queues the graph. */
cudnnStatus_t run_graph(const descriptor &graph, const descriptor &pack, cudaStream_t stream);

} // namespace sim
