"""The repository's top-level folders, and how long the collector keeps what is in the temporary ones.

A backend may add folders of its own, for locks and probes.
"""

BLOBS = "blobs/"  # layers and other files, by digest
CHUNKS = "chunks/"  # for each blob, the hashes of its chunks
PINS = "pins/"  # for each node, the blobs that it is using
SWEEPS = "sweeps/"  # for each running collector, the blobs that it may be about to delete

TEMPLATES = "templates/"  # one record for each template or user's snapshot
INDEX = "index/"  # empty objects whose keys list those records, newest first
DERIVED = "derived/"  # cached snapshots that no tag names
# The least version of the collector that knows every kind of reference in the repository. It is in DERIVED
# since every release's collector reads that folder, and stops at a record whose format is too new.
COLLECTOR_VERSION = f"{DERIVED}collector-version"
RECOVERY = "recovery/"  # for each sandbox that has durable checkpoints, all that its recovery needs

TEAMS = "teams/"  # the roster of teams and keys, and a ledger for each team that has a quota
UPLOADS = "uploads/"  # archives that users have sent for builds
BUILDS = "builds/"  # the status of each template build
CLAIMS = f"{BUILDS}claims/"  # for each slow conversion or build under way, an object that its node renews
WEBHOOKS = "webhooks/"  # for each team that has any, all of its webhooks
SECRETS = "secrets/"  # each team's secrets, and the authority that guests with rules trust, all encrypted
REVOKED_SESSIONS = "revoked-sessions/"  # the console's sessions that have been signed out
# The collector deletes uploads, builds' statuses and revocations at this age. No session lasts longer.
RETENTION_SECONDS = 7 * 86400

REQUESTS = "requests/"  # the replies to requests that had an idempotency key
REQUESTS_RETENTION_SECONDS = 86400
