"""Saving and resuming a run, also when its dataset has changed.

A run whose dataset never changed is a position in its plan. After a change it must neither repeat nor skip a sample, so
it works out which turns each candidate has had, and draws the rest from queues (see `_plan/order/continued`).
`resume.py` is the way in. The words, with the keys under which a state stores them:

- A *stage* of a run (`stages`) is one of its datasets, with the position at which the run left it.
- A *predecessor* (`sources`) is a part of an earlier stage whose turns a later part takes over.
- The *continued order* (`course`) is the order of the epochs after the last change.
- A part is *paced* if weights or a fractional repeat make its rounds differ from the epochs. A *round* gives each
  candidate its repeats once.
"""
