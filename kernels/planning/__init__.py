"""The device planner's kernels. They run in the order `batch`, `sharing`, `cuts`, `schedule`, `balance`.

A call with no plan runs `cuts` and `schedule`, or `schedule` alone if its batch is small. No program ever waits for
another: a sum or a rank over the whole batch comes from an earlier launch, or from reading the whole batch.
"""
