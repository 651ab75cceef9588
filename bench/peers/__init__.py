"""Who is timed: our back ends and the other libraries."""
