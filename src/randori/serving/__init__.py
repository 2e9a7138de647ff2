"""The HTTP policy server of `randori serve`, which can also train on its clients' episodes.

`start` is the entry point. A request passes through `server` and `connections` (sockets), `app`
(access, routes, batching), `messages` and `json_codec` (validation), and `policy_server` (episodes
and inference). With `--learn`, its steps go on to `external_source`, from which `online_training`
learns.
"""
