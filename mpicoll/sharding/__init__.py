"""Sharded arrays. Only `array`, `creation`, `files`, `agreement`, `execution` and `transfer` need MPI.

A guide for code that chooses layouts itself:

    graph = graph.trace(fn, *examples)        # fn may call mc.grad; examples are Specs, arrays or trees of them
    for node in graph.nodes:                  # node.rule, node.inputs and node.output (Values), node.factors
        specs = [value.spec for value in node.inputs]

A `Value` that is neither in `graph.inputs` nor a node's output has a `.constant`. `graph.written` holds the last value
of each input that `fn` changed in place.

`node.factors` (`rule.Factors`) gives a factor, or None for "cannot be cut", to each dimension of each input and of
the output. `.names` lists them (for matmul: batch, m, k, n), `.reduced` those whose cut leaves a reduction pending, and
`.places(name)` where one occurs. Lengths along a factor in `.recut` differ among the operands. Inputs in `.unread` only
lend their cuts and never move. If `.pinned`, the user fixed the layout, whatever the cuts.

    step = steps.step_under(node.rule, specs, mesh, {factor: ("x",)})   # these cuts; step.inputs and .output are Specs
    step = steps.natural_step(node.rule, tuple(specs))                  # the cuts that propagation would choose

A Spec's `.piece_sizes` has each rank's element count, and `.finished()` is it with nothing pending. A number has no
layout. Slices and reshapes give specs with uneven `.bounds`.

    legs = routes.route(source, target)       # a reshard: leg.collective, .axes, .ranks, .received (bytes per rank)
    routes.reshard_bytes(source, target)      # their sum over legs and ranks
    step.exchanges                            # legs that the op runs itself, as cumsum does

    result = array.run_step(step, operands)   # reshards each operand to step.inputs, runs the kernel, finishes nothing
    moved = array.moved(operand, spec)        # a reshard alone, of a sharded or plain array, with no further check

To run, the specs must be on a mesh from `comm.mesh`. Steps on equal specs are equal, so a choice of cuts made on a bare
`Mesh` is carried over by calling `step_under` again.
"""
