"""What Lightning's Trainer, transformers' and troupe's own share, on top of a Loop.

Every worker runs the whole framework, as one process would with a batch that covers all of theirs. Only the
passes are shared out. What a pass leaves behind is recorded, undone, and replayed on every worker in the
order of the batches. So all workers hold the same state, none is lost with one of them, and any can be
rank 0.
"""
