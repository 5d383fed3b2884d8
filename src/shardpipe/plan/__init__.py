"""Which sample comes when, on which rank: a pure function of index columns and options.

Saved states refer to these plans. A change to any result needs a new `state.PLAN_VERSION`.
"""
