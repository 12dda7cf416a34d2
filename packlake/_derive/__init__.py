"""Computing data from a lake and storing it there.

Each command has a module: `derive` (with its machinery in `function`), `embed`, `measure`, `dedupe`, `shots` and
`shrink` (with `copies`). Their tasks can run on any machine and commit nothing; the caller commits what they return.
"""
