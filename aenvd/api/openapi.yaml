openapi: 3.1.0
info:
  title: aenvd
  version: "1"
  description: >-
    E2B's API and aenvd's additions. Routes under the tag `sandbox` are addressed to one sandbox, by the host
    name `{port}-{id}.{domain}` or by the headers `E2b-Sandbox-Id` and `E2b-Sandbox-Port`. Any path on a port
    other than 49983 goes to the guest's own server. A key sees only its own team's things. The
    administrator's is the default team's, unless the header `X-Team-ID` names another.
security: [{ApiKey: []}]

x-shorthand:
  - &text {type: string}
  - &texts {type: array, items: *text}
  - &names {type: object, additionalProperties: *text}
  - &count {type: integer, minimum: 0}
  - &flag {type: boolean}
  - &time {type: string, pattern: '^\d{4}-\d\d-\d\dT[\d:.]+Z$'}
  - &id {name: id, in: path, required: true, schema: *text}
  - &reference {name: reference, in: path, required: true, schema: *text, description: "A name or an ID, with an optional :tag"}
  - &buildId {name: build_id, in: path, required: true, schema: *text}
  - &limit {name: limit, in: query, schema: {type: integer, minimum: 1}}
  - &next {name: nextToken, in: query, schema: *text, description: From the header X-Next-Token of the last page}
  - &offset {name: offset, in: query, schema: {type: integer, minimum: 0, maximum: 10000}}
  - &ascending {name: orderAsc, in: query, schema: *flag}
  - &since {name: start, in: query, schema: {type: string, format: date-time}}
  - &until {name: end, in: query, schema: {type: string, format: date-time}}
  - &eventType {enum: [sandbox.lifecycle.created, sandbox.lifecycle.paused, sandbox.lifecycle.resumed, sandbox.lifecycle.updated, sandbox.lifecycle.checkpointed, sandbox.lifecycle.killed]}
  - &eventTypes {name: types, in: query, schema: {type: array, items: *eventType}}
  - &events {description: Events, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/SandboxEvent"}}}}}
  - &webhookId {name: webhook_id, in: path, required: true, schema: *text}
  - &webhook {description: A webhook, content: {application/json: {schema: {$ref: "#/components/schemas/Webhook"}}}}
  - &path {name: path, in: query, required: true, schema: *text}
  - &uid {name: uid, in: query, schema: *count}
  - &gid {name: gid, in: query, schema: *count}
  - &mode {name: mode, in: query, schema: *count}
  - &force {name: force, in: query, schema: *flag}
  - &error {description: A failure, content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}}
  - &fault {description: A failure, content: {application/json: {schema: {$ref: "#/components/schemas/Fault"}}}}
  - &done {"204": {description: Done}, default: *error}
  - &bytes {application/octet-stream: {}}
  - &object {description: The object, content: {application/json: {schema: {type: object}}}}
  - &handle {description: A running sandbox, content: {application/json: {schema: {$ref: "#/components/schemas/Handle"}}}}
  - &snapshot {description: A snapshot, content: {application/json: {schema: {$ref: "#/components/schemas/Snapshot"}}}}
  - &checkpoint {description: A checkpoint, content: {application/json: {schema: {$ref: "#/components/schemas/Checkpoint"}}}}
  - &optional {type: [string, "null"]}
  - &team {description: A team, content: {application/json: {schema: {$ref: "#/components/schemas/Team"}}}}
  - &apiKey {description: A key, content: {application/json: {schema: {$ref: "#/components/schemas/Key"}}}}
  - &volume {description: A volume, content: {application/json: {schema: {$ref: "#/components/schemas/Volume"}}}}
  - &entry {description: The entry, content: {application/json: {schema: {$ref: "#/components/schemas/VolumeEntry"}}}}

paths:
  /health:
    get: {summary: Whether a base sandbox can be created, security: [], responses: *done}
  /metrics:
    get: {summary: Metrics for Prometheus, security: [], responses: {"200": {description: Metrics, content: {text/plain: {}}}}}
  /openapi.yaml:
    get: {summary: This document, security: [], responses: {"200": {description: It, content: {application/yaml: {}}}}}
  /nodes:
    get:
      summary: List nodes
      responses:
        "200": {description: Nodes, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Node"}}}}}
        default: *error
  /nodes/{id}:
    get:
      summary: Describe a node
      parameters: [*id]
      responses:
        "200": {description: The node, content: {application/json: {schema: {$ref: "#/components/schemas/Node"}}}}
        default: *error
    delete:
      summary: Forget a node that is lost for good, and its sandboxes
      parameters: [*id]
      responses: *done
  /nodes/{id}/drain:
    parameters: [*id]
    put:
      summary: Start nothing more on a node, and move its sandboxes to the others
      responses: {"202": {description: It has begun}, default: *error}
    delete:
      summary: Stop draining a node
      responses: *done
  /teams:
    get:
      summary: List the key's own team, or every team for the administrator
      responses:
        "200": {description: Teams, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Team"}}}}}
        default: *error
    post:
      summary: Make a team
      requestBody: {content: {application/json: {schema: {type: object, required: [name], properties: {name: *text, quota: {$ref: "#/components/schemas/Quota"}}}}}}
      responses: {"201": *team, default: *error}
  /teams/{id}:
    parameters: [*id]
    patch:
      summary: Change the limits that are given; null removes one
      requestBody: {content: {application/json: {schema: {type: object, required: [quota], properties: {quota: {$ref: "#/components/schemas/Quota"}}}}}}
      responses: {"200": *team, default: *error}
    delete:
      summary: Delete a team that has nothing left, and its keys
      responses: *done
  /teams/{id}/usage:
    get:
      summary: A team, with what it uses now in the whole cluster
      parameters: [*id]
      responses: {"200": *team, default: *error}
  /api-keys:
    get:
      summary: List the team's keys
      responses:
        "200": {description: Keys, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Key"}}}}}
        default: *error
    post: &newKey
      summary: Make a key. Only this reply has the key itself
      requestBody: {content: {application/json: {schema: {type: object, required: [name], properties: {name: *text, readOnly: *flag, expiresAt: *text}}}}}
      responses: {"201": *apiKey, default: *error}
  /api-keys/current:
    get:
      summary: Say whose the request's key is
      responses:
        "200": {description: The key, content: {application/json: {schema: {type: object, required: [id, teamID, readOnly, isAdmin]}}}}
        default: *error
  /api-keys/{id}:
    parameters: [*id]
    patch:
      summary: Rename a key
      requestBody: {content: {application/json: {schema: {type: object, required: [name], properties: {name: *text}}}}}
      responses: {"200": *apiKey, default: *error}
    delete: &revokeKey
      summary: Revoke a key, with its tokens, streams and console sessions
      responses: *done
  /admin/teams/{team_id}/api-keys:
    parameters: [&teamId {name: team_id, in: path, required: true, schema: *text}]
    post: *newKey
  /admin/teams/{team_id}/api-keys/{id}:
    parameters: [*teamId, *id]
    delete: *revokeKey
  /revoked-sessions/{id}:
    parameters: [*id]
    put:
      summary: End a session of the console, on every node and gateway
      responses: *done
    get:
      summary: Whether a session of the console has been ended; 404 if not
      responses: *done
  /pools:
    get:
      summary: What each pool holds, and aims to hold
      responses:
        "200":
          description: By the pool's name
          content: {application/json: {schema: {additionalProperties: {required: [spares, target], properties: {spares: *count, target: *count}}}}}
        default: *error
    delete:
      summary: Empty the pools, and forget the demand so far
      responses: *done

  /v2/sandboxes:
    post: &create
      summary: Create a sandbox
      parameters: [&key {name: Idempotency-Key, in: header, schema: *text}]
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/NewSandbox"}}}}
      responses: {"201": *handle, default: *error}
    get: &list
      summary: List sandboxes
      parameters:
        - *limit
        - *next
        - {name: state, in: query, schema: *text}
        - {name: metadata, in: query, schema: *text}
        - {name: template, in: query, schema: *text}
        - {name: startedAfter, in: query, schema: *text}
        - {name: search, in: query, schema: *text, description: "Words that must all be in its ID, its template or its metadata's key=value"}
        - {name: order, in: query, schema: {enum: [asc, desc]}}
        - {name: X-Allow-Partial, in: header, schema: *text, description: "With true, a gateway leaves out the nodes that do not answer"}
      responses:
        "200": {description: Sandboxes, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Listed"}}}}}
        default: *error
  /sandboxes:
    post: *create
    get: {<<: *list, summary: "List the running sandboxes, with no pages"}
  /sandboxes-cold:
    post:
      summary: Boot an image with no template
      parameters: [*key]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ColdStart"}}}}
      responses: {"201": *handle, default: *error}
  /sandboxes/metrics:
    get:
      summary: The latest sample of several sandboxes
      parameters: [{name: sandbox_ids, in: query, schema: *text}]
      responses:
        "200":
          description: By sandbox
          content: {application/json: {schema: {type: object, required: [sandboxes], properties: {sandboxes: {additionalProperties: {$ref: "#/components/schemas/Metric"}}}}}}
        default: *error
  /sandboxes/groups:
    get:
      summary: Count sandboxes by the value of a metadata key
      parameters: [{name: key, in: query, schema: *text, description: "Without it, only the keys are counted"}]
      responses:
        "200":
          description: A gateway leaves out the nodes that do not answer, and names them in X-Missing-Nodes
          content:
            application/json:
              schema:
                type: object
                required: [keys, groups]
                properties:
                  keys: {type: object, additionalProperties: *count, description: "The 50 commonest metadata keys, and how many sandboxes have each"}
                  groups:
                    type: array
                    description: One for each value, with the latest start first
                    items:
                      type: object
                      required: [value, startedAt, running, paused]
                      properties:
                        value: *text
                        startedAt: *time
                        running: *count
                        paused: {type: object, additionalProperties: *count, description: By the cause of the last stop}
        default: *error
  /sandboxes/{id}:
    parameters: [*id]
    get:
      summary: Describe a sandbox
      responses:
        "200": {description: The sandbox, content: {application/json: {schema: {$ref: "#/components/schemas/Detail"}}}}
        default: *error
    delete: {summary: Kill a sandbox, responses: *done}
  /v2/sandboxes/{id}/connect: &connect
    parameters: [*id]
    post:
      summary: Resume a sandbox (201), or extend its life (200)
      requestBody: {content: {application/json: {schema: {type: object, properties: {timeout: *count, memory: *flag, autoPause: *flag, cpuCount: *count, memoryMB: *count}}}}}
      responses: {"200": *handle, "201": *handle, default: *error}
  /sandboxes/{id}/connect: *connect
  /sandboxes/{id}/resume: *connect
  /sandboxes/{id}/timeout:
    parameters: [*id]
    post:
      summary: Set the seconds that are left
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [timeout], properties: {timeout: *count}}}}}
      responses: *done
  /sandboxes/{id}/refreshes:
    parameters: [*id]
    post:
      summary: Extend a sandbox's life
      requestBody: {content: {application/json: {schema: {type: object, properties: {duration: *count}}}}}
      responses: *done
  /sandboxes/{id}/pause:
    parameters: [*id]
    post:
      summary: Pause a sandbox
      requestBody: {content: {application/json: {schema: {type: object, properties: {memory: *flag, requireHealthyGuest: *flag, pausedRetentionSeconds: *count}}}}}
      responses: *done
  /sandboxes/{id}/fork:
    parameters: [*id]
    post:
      summary: Fork a sandbox
      parameters: [*key]
      requestBody: {content: {application/json: {schema: {type: object, properties: {count: *count, timeout: *count, checkpointID: *text, pointID: *text, metadata: *names, envVars: *names, autoPause: *flag, durability: {$ref: "#/components/schemas/Durability"}, children: {$ref: "#/components/schemas/Children"}}}}}}
      responses:
        "201":
          description: Each child, or why it did not start
          content:
            application/json:
              schema:
                type: array
                items:
                  minProperties: 1
                  additionalProperties: false
                  properties: {sandbox: {$ref: "#/components/schemas/Handle"}, error: {$ref: "#/components/schemas/Error"}}
        default: *error
  /sandboxes/{id}/checkpoints:
    parameters: [*id]
    post:
      summary: Capture a sandbox on its node
      parameters: [*key]
      requestBody: {content: {application/json: {schema: {type: object, properties: {name: {type: string, maxLength: 256}, durable: *flag}}}}}
      responses: {"201": *checkpoint, default: *error}
    get:
      summary: List its checkpoints, oldest first
      parameters: [*limit, *next]
      responses:
        "200": {description: Checkpoints, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Checkpoint"}}}}}
        default: *error
  /sandboxes/{id}/checkpoints/{checkpoint_id}:
    parameters: [*id, {name: checkpoint_id, in: path, required: true, schema: *text}]
    get:
      summary: Describe a checkpoint
      parameters: [{name: wait, in: query, schema: {type: number, minimum: 0, maximum: 600}, description: The most seconds to wait while it is uploading}]
      responses: {"200": *checkpoint, default: *error}
    delete: {summary: Delete a checkpoint, responses: *done}
  /sandboxes/{id}/checkpoints/{checkpoint_id}/durable:
    parameters: [*id, {name: checkpoint_id, in: path, required: true, schema: *text}]
    post: {summary: Upload a checkpoint in the background, responses: {"202": *checkpoint, default: *error}}
  /sandboxes/{id}/durability:
    parameters: [*id]
    get:
      summary: Which durable checkpoints a sandbox gets by itself
      responses:
        "200": {description: Its policy, content: &durability {application/json: {schema: {$ref: "#/components/schemas/Durability"}}}}
        default: *error
    put: {summary: Replace that policy, requestBody: {required: true, content: *durability}, responses: *done}
  /sandboxes/{id}/recover:
    parameters: [*id]
    post:
      summary: Start a new sandbox, on any node, from this one's last durable checkpoint
      parameters: [*key]
      requestBody: {content: {application/json: {schema: {type: object, properties: {checkpointID: *text, timeout: *count}}}}}
      responses: {"201": *handle, default: *error}
  /sandboxes/{id}/rollback:
    parameters: [*id]
    post:
      summary: Go back to a checkpoint, or to any point of its lineage
      requestBody: {required: true, content: {application/json: {schema: {type: object, properties: {checkpointID: *text, pointID: *text, timeout: *count}}}}}
      responses: {"200": *handle, default: *error}
  /sandboxes/{id}/diff:
    get:
      summary: What differs between two states of its root disk
      parameters:
        - *id
        - {name: from, in: query, schema: {type: string, default: start}, description: "A checkpoint's ID, start or now"}
        - {name: to, in: query, schema: {type: string, default: now}, description: Likewise}
        - {name: scope, in: query, schema: {enum: [sandbox, lineage]}, description: "With lineage, those two may be any of its points"}
        - {name: path, in: query, schema: {type: string, default: /}}
        - {name: repo, in: query, schema: *text, description: "In place of path: a git repository's root. Paths are relative to it, and what git ignores is left out"}
        - {name: format, in: query, schema: {enum: [json, patch, tar]}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 10000}}
        - {name: maxBytes, in: query, schema: {type: integer, minimum: 1, maximum: 67108864}}
        - {name: memory, in: query, schema: *flag, description: "If false, what the guest had not synced is left out"}
        - {name: unsafePaths, in: query, schema: *flag, description: "If true, a patch holds .git too, for git apply --unsafe-paths"}
      responses:
        "200":
          description: The changes
          headers: {X-Diff-Truncated: {schema: *flag}}
          content: {application/json: {schema: {$ref: "#/components/schemas/Diff"}}, text/x-diff: {}, application/x-tar: {}}
        default: *error
  /sandboxes/{id}/runs:
    parameters: [*id]
    post:
      summary: Start a command, exactly once for its Idempotency-Key
      parameters:
        - *key
        - &runWait {name: wait, in: query, schema: {type: number, minimum: 0, maximum: 600}, description: The seconds to wait for the run's end}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NewRun"}}}}
      responses:
        "201": &run {description: The run, content: {application/json: {schema: {$ref: "#/components/schemas/Run"}}}}
        default: *error
    get:
      summary: Its latest runs and grades, oldest first and without their output
      parameters: [{name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000}}]
      responses:
        "200": {description: The runs, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/ListedRun"}}}}}
        default: *error
  /sandboxes/{id}/runs/{run_id}:
    get:
      summary: A run, with its output so far
      parameters: [*id, &runID {name: run_id, in: path, required: true, schema: *text}, *runWait]
      responses: {"200": *run, default: *error}
  /sandboxes/{id}/runs/{run_id}/kill:
    post:
      summary: Kill all that a run has started
      parameters: [*id, *runID]
      responses: *done
  /sandboxes/{id}/grade:
    post:
      summary: Run a command in a throwaway copy of a trusted point, with only the sandbox's changes under paths
      parameters: [*id, *key]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NewGrade"}}}}
      responses:
        "200": {description: The grade, content: {application/json: {schema: {$ref: "#/components/schemas/Grade"}}}}
        default: *error
  /sandboxes/{id}/lineage:
    get:
      summary: The tree that it is part of
      parameters: [*id]
      responses:
        "200": {description: Each node after its parent, content: {application/json: {schema: {$ref: "#/components/schemas/Lineage"}}}}
        default: *error
  /sandboxes/{id}/network:
    parameters: [*id]
    put:
      summary: Replace a sandbox's egress policy
      requestBody: {content: {application/json: {schema: {type: object, properties: {allowOut: *texts, denyOut: *texts, dnsServers: *texts, rules: {$ref: "#/components/schemas/NetworkRules"}, egressProxy: {$ref: "#/components/schemas/EgressProxy"}, allow_internet_access: *flag}}}}}
      responses: *done
    patch:
      summary: Change a sandbox's lists or its internet access, and keep the rest of its policy
      description: If a value in `expected` is not the current one, nothing changes, and the answer is 409 `policy_changed`.
      requestBody: {content: {application/json: {schema: {type: object, properties: {allowOut: *texts, denyOut: *texts, dnsServers: *texts, allow_internet_access: *flag, expected: {type: object, properties: {allowOut: *texts, denyOut: *texts, dnsServers: *texts, allow_internet_access: *flag}}}}}}}
      responses: *done
  /sandboxes/{id}/services:
    parameters: [*id]
    get:
      summary: The services that a sandbox is granted
      responses:
        "200":
          description: Each service's port on the guest's loopback
          content: &grants {application/json: {schema: &ports {type: object, maxProperties: 32, additionalProperties: {type: integer, minimum: 1, maximum: 65535}}}}
        default: *error
    put:
      summary: Replace a sandbox's grants, and cut the connections of those that end
      requestBody: {content: *grants}
      responses: *done
  /services:
    get:
      summary: The services on offer
      responses:
        "200":
          description: In order of name
          content: {application/json: {schema: {type: array, items: {required: [name, offeredAt], properties: {name: *text, offeredAt: *time}}}}}
        default: *error
  /services/{name}/offer:
    get:
      summary: A WebSocket that keeps a service on offer, and announces guests' connections to it
      parameters:
        - {name: name, in: path, required: true, schema: *text}
        - {name: id, in: query, required: true, schema: *text, description: The same at each reconnect}
        - &atNode {name: node, in: query, schema: *text, description: For a gateway}
      responses: {"101": {description: On offer}, default: *error}
  /service-connections/{ticket}:
    get:
      summary: A WebSocket whose binary messages are an announced connection
      parameters: [{name: ticket, in: path, required: true, schema: *text}, *atNode]
      responses: {"101": {description: Connected}, default: *error}
  /sandboxes/{id}/paused-retention:
    parameters: [*id]
    put:
      summary: Set how long a pause is kept; null means for ever
      requestBody: {content: {application/json: {schema: {type: object, properties: {pausedRetentionSeconds: &seconds {type: [integer, "null"]}}}}}}
      responses: *done
  /sandboxes/{id}/custom-extension-params:
    parameters: [*id]
    get: {summary: The extension's parameters, responses: {"200": *object, default: *error}}
    patch:
      summary: Have the extension change them
      requestBody: {content: {application/json: {schema: {type: object}}}}
      responses: {"200": *object, default: *error}
  /sandboxes/{id}/move:
    post:
      summary: Move a sandbox to another node of the cluster
      parameters: [*id]
      requestBody: {content: {application/json: {schema: {type: object, properties: {nodeID: *text}}}}}
      responses:
        "200": {description: Where it is now, content: {application/json: {schema: {type: object, required: [sandboxID, nodeID], additionalProperties: *text}}}}
        default: *error
  /sandboxes/{id}/balloon:
    parameters: [*id]
    put:
      summary: Ask the guest to hand memory back
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [amountMB], properties: {amountMB: *count}}}}}
      responses: *done
    get:
      summary: How much it has handed back
      responses:
        "200": {description: The amount, content: {application/json: {schema: {type: object, required: [actualMB], properties: {actualMB: *count}}}}}
        default: *error
  /sandboxes/{id}/stops:
    parameters: [*id]
    get:
      summary: The stops of the last day
      responses:
        "200": {description: Newest first, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Stop"}}}}}
        default: *error
  /unstable/sandboxes/{id}/record:
    parameters: [*id]
    get:
      summary: What is known of a sandbox, which may have ended, with its stops and its egress decisions
      responses:
        "200": {description: The record, content: {application/json: {schema: {$ref: "#/components/schemas/SandboxRecord"}}}}
        default: *error
  /events/sandboxes:
    get:
      summary: The team's lifecycle events, 10 at a time unless `limit` says up to 100
      parameters: [*offset, *limit, *ascending, *eventTypes, *since, *until]
      responses: {"200": *events, default: *error}
  /events/sandboxes/{id}:
    get:
      summary: One sandbox's lifecycle events
      parameters: [*id, *offset, *limit, *ascending, *eventTypes, *since, *until]
      responses: {"200": *events, default: *error}
  /events/webhooks:
    get:
      summary: List the team's webhooks
      responses:
        "200": {description: Webhooks, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Webhook"}}}}}
        default: *error
    post:
      summary: Add a webhook
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/WebhookSettings", required: [name, url, events, signatureSecret]}}}
      responses: {"201": *webhook, default: *error}
  /events/webhooks/{webhook_id}:
    parameters: [*webhookId]
    get: {summary: Describe a webhook, responses: {"200": *webhook, default: *error}}
    patch:
      summary: Change the settings that are given
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/WebhookSettings"}}}}
      responses: {"200": *webhook, default: *error}
    delete: {summary: Delete a webhook, responses: {"200": {description: Deleted}, default: *error}}
  /events/webhooks/{webhook_id}/deliveries:
    get:
      summary: The attempts to call a webhook, grouped by event
      parameters:
        - *webhookId
        - *limit
        - *ascending
        - *since
        - *until
        - {name: cursor, in: query, schema: *text, description: The nextCursor of the last page}
        - {name: deliveryStatus, in: query, explode: false, schema: {type: array, items: {enum: [success, failed]}}}
        - {name: eventType, in: query, explode: false, schema: {type: array, items: *eventType}}
      responses:
        "200": {description: A page, content: {application/json: {schema: {$ref: "#/components/schemas/WebhookDeliveries"}}}}
        default: *error
  /events/webhooks/{webhook_id}/stats:
    get:
      summary: The attempts of each hour, by default in the last day
      parameters: [*webhookId, *since, *until]
      responses:
        "200":
          description: Sums
          content:
            application/json:
              schema:
                $ref: "#/components/schemas/WebhookSums"
                required: [buckets]
                properties: {buckets: {type: array, items: {$ref: "#/components/schemas/WebhookSums", required: [timestamp]}}}
        default: *error
  /audit-log:
    get:
      summary: Administrative acts, for the administrator
      parameters: [*offset, *limit, *ascending, *since, *until, {name: teamID, in: query, schema: *text}, {name: keyID, in: query, schema: *text}]
      responses:
        "200": {description: Acts, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Act"}}}}}
        default: *error
  /sandboxes/{id}/metrics:
    parameters: [*id, {name: start, in: query, schema: *count}, {name: end, in: query, schema: *count}]
    get:
      summary: Samples of a sandbox's use
      responses:
        "200": {description: Oldest first, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Metric"}}}}}
        default: *error
  /sandboxes/{id}/serial:
    parameters: [*id]
    get:
      summary: The end of its serial console
      responses: {"200": {description: What the guest printed, content: {text/plain: {}}}, default: *error}
  /sandboxes/{id}/start-command:
    parameters: [*id]
    get:
      summary: The end of what a running guest's start command has printed
      responses:
        "200":
          description: Its stdout and stderr together
          content: {application/json: {schema: {type: object, required: [status, output, droppedBytes], properties: {status: *text, output: *text, droppedBytes: *count}}}}
        default: *error
  /sandboxes/{id}/processes:
    parameters: [*id]
    get:
      summary: Every process in a running guest
      responses:
        "200": {description: By ID, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Process"}}}}}
        default: *error
  /sandboxes/{id}/ports:
    parameters: [*id]
    get:
      summary: The TCP ports on which a running guest listens
      responses:
        "200": {description: By number, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Port"}}}}}
        default: *error
  /sandboxes/{id}/logs:
    parameters: [*id, *limit, {name: start, in: query, schema: *count}]
    get:
      summary: A sandbox's events, from a time in milliseconds
      responses:
        "200":
          description: Events
          content:
            application/json:
              schema:
                type: object
                required: [logs, logEntries]
                properties:
                  logs: {type: array, items: {required: [timestamp, line]}}
                  logEntries: &logEntries {type: array, items: {$ref: "#/components/schemas/LogEntry"}}
        default: *error
  /v2/sandboxes/{id}/logs:
    parameters:
      - *id
      - *limit
      - {name: cursor, in: query, schema: *count}
      - {name: direction, in: query, schema: {enum: [forward, backward]}}
      - {name: level, in: query, schema: *text}
      - {name: search, in: query, schema: *text}
    get:
      summary: A sandbox's events
      responses:
        "200": &logs {description: Entries, content: {application/json: {schema: {type: object, required: [logs], properties: {logs: *logEntries}}}}}
        default: *error

  /sandboxes/{id}/snapshots:
    parameters: [*id]
    post:
      summary: Take a snapshot
      parameters: [*key]
      requestBody: {content: {application/json: {schema: {type: object, properties: {name: *text, memory: *flag, checkpointID: *text}}}}}
      responses: {"201": *snapshot, default: *error}
  /snapshots:
    get:
      summary: List snapshots
      parameters: [*limit, *next, {name: sandboxID, in: query, schema: *text}, {name: name, in: query, schema: *text}]
      responses:
        "200": {description: Newest first, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Snapshot"}}}}}
        default: *error
  /snapshots/{reference}:
    parameters: [*reference]
    get: {summary: Describe a snapshot, responses: {"200": *snapshot, default: *error}}
  /snapshots/{reference}/push:
    parameters: [*reference]
    post:
      summary: Push the root disk to a registry, as an overlaybd image
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [image], properties: {image: *text, allowUnsynced: *flag, registry: {$ref: "#/components/schemas/Credentials"}}}}}
      responses:
        "201": {description: Its name by digest, content: {application/json: {schema: {type: object, required: [imageRef], properties: {imageRef: *text}}}}}
        default: *error

  /images:
    post:
      summary: Upload an OCI layout, or an archive from docker save
      requestBody: {required: true, content: *bytes}
      responses:
        "201": {description: A name for it, content: {application/json: {schema: {type: object, required: [image], properties: {image: *text}}}}}
        default: *error
  /archives:
    post:
      summary: Upload a tar archive of a grade's hidden files
      requestBody: {required: true, content: *bytes}
      responses:
        "201": {description: Its ID, content: {application/json: {schema: {type: object, required: [archiveID], properties: {archiveID: *text}}}}}
        default: *error
  /v3/templates:
    post:
      summary: Ask for a build
      parameters: [*key]
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {name: *text, tags: *texts, cpuCount: *count, memoryMB: *count, diskSizeMB: *count, minFreeDiskMb: *count}}}}
      responses:
        "202": {description: The build, content: {application/json: {schema: {type: object, required: [templateID, buildID, public, names, tags, aliases]}}}}
        default: *error
  /templates/{id}/files/{hash}:
    parameters: [*id, {name: hash, in: path, required: true, schema: *text}]
    get:
      summary: Where to upload a COPY's files
      responses:
        "201": {description: A signed link, content: {application/json: {schema: {type: object, required: [present, url], properties: {present: *flag, url: *text}}}}}
        default: *error
  /build-files/{name}:
    parameters:
      - {name: name, in: path, required: true, schema: *text}
      - {name: expires, in: query, required: true, schema: *count}
      - {name: signature, in: query, required: true, schema: *text}
    put:
      summary: Upload a COPY's files, as a tar
      security: []
      requestBody: {required: true, content: *bytes}
      responses: {"200": *object, default: *error}
  /v2/templates/{id}/builds/{build_id}:
    parameters: [*id, *buildId]
    post:
      summary: Start a build
      parameters: [*key]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Recipe"}}}}
      responses: {"202": {description: Started}, default: *error}
  /templates/{id}/builds/{build_id}/status:
    parameters: [*id, *buildId, *limit, {name: logsOffset, in: query, schema: *count}, &level {name: level, in: query, schema: {enum: [debug, info, warn, error]}}]
    get:
      summary: A build's state, and a page of its log
      responses:
        "200":
          description: The state
          content:
            application/json:
              schema:
                type: object
                required: [templateID, buildID, status, logs, logEntries]
                properties:
                  status: &status {enum: [waiting, building, ready, error]}
                  logs: *texts
                  logEntries: *logEntries
                  reason: {required: [message, step], properties: {message: *text, step: *text, logEntries: *logEntries}}
        default: *error
  /templates/{id}/builds/{build_id}/logs:
    parameters:
      - *id
      - *buildId
      - *limit
      - *level
      - {name: offset, in: query, schema: *count}
      - {name: cursor, in: query, schema: *count, description: A time in milliseconds}
      - {name: direction, in: query, schema: {enum: [forward, backward]}}
    get: {summary: A page of a build's log, responses: {"200": *logs, default: *error}}
  /templates/{id}/builds/{build_id}/layers:
    parameters: [*id, *buildId]
    get:
      summary: The layers of a template's or a snapshot's build, and how much of each the answering node holds
      responses:
        "200":
          description: Lowest first
          content:
            application/json:
              schema:
                type: object
                required: [nodeID, layers]
                properties: {nodeID: *text, hasMemory: *flag, layers: {type: array, items: {$ref: "#/components/schemas/Layer"}}}
        default: *error
  /v2/templates: &templates
    get:
      summary: List templates
      parameters: [*limit, *next, {name: search, in: query, schema: *text}]
      responses:
        "200": {description: Newest first, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Template"}}}}}
        default: *error
  /templates: *templates
  /templates/tags:
    post:
      summary: Point tags at a build
      parameters: [*key]
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [target, tags], properties: {target: *text, tags: *texts}}}}}
      responses:
        "201": {description: The build, content: {application/json: {schema: {type: object, required: [buildID, tags]}}}}
        default: *error
    delete:
      summary: Remove tags
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [name, tags], properties: {name: *text, tags: *texts}}}}}
      responses: *done
  /templates/aliases/{reference}:
    parameters: [*reference]
    get:
      summary: Find a template by its name
      responses:
        "200": {description: Its ID, content: {application/json: {schema: {type: object, required: [templateID, public]}}}}
        default: *error
  /templates/{reference}/tags:
    parameters: [*reference]
    get:
      summary: List a template's tags
      responses:
        "200": {description: Tags, content: {application/json: {schema: {type: array, items: {required: [tag, buildID, createdAt]}}}}}
        default: *error
  /builds:
    get:
      summary: List the team's builds of the last 7 days, failed ones included
      parameters: [*limit, *next]
      responses:
        "200":
          description: The last to change comes first. `isKept` says whether a sandbox can start from the build.
          content: {application/json: {schema: {type: array, items: {required: [templateID, buildID, name, status, createdAt, tags, isKept], properties: {templateID: *text, buildID: *text, name: *text, status: *text, createdAt: *time, tags: *texts, isKept: *flag}}}}}
        default: *error
  /templates/{reference}/builds:
    parameters:
      - *reference
      - *limit
      - *next
      - {name: statuses, in: query, schema: *text, description: Joined by commas}
      - {name: status, in: query, schema: *text, description: The same as statuses}
      - {name: tags, in: query, schema: *text, description: "Builds with any of these, joined by commas"}
    get:
      summary: List a template's builds
      responses:
        "200": {description: Newest first, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Build"}}}}}
        default: *error
  /v2/templates/{reference}: &template
    parameters: [*reference]
    get:
      summary: Describe a template, with a page of its tagged builds
      parameters: [*limit, *next]
      responses:
        "200": {description: The template, content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}}
        default: *error
    patch:
      summary: Share a template with every team, or stop sharing it
      requestBody: {content: {application/json: {schema: {type: object, properties: {public: *flag}}}}}
      responses:
        "200": {description: Its names, content: {application/json: {schema: {type: object, required: [names], properties: {names: *texts}}}}}
        default: *error
  /templates/{reference}:
    <<: *template
    delete: {summary: "Delete a template or a snapshot, or one of its tags or builds", responses: *done}

  /secrets:
    post:
      summary: Create a secret
      parameters: [*key]
      requestBody: {required: true, content: {application/json: {schema: {type: object, additionalProperties: false, required: [name, value], properties: {name: *text, value: *text, metadata: *names, randomizedPlaceholder: *flag}}}}}
      responses:
        "201": &secret {description: "The secret, without its value", content: {application/json: {schema: {$ref: "#/components/schemas/Secret"}}}}
        default: *error
    get:
      summary: List secrets
      parameters: [*limit, *next]
      responses:
        "200": {description: A page of secrets, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Secret"}}}}}
        default: *error
  /secrets/{id}:
    parameters: [*id]
    get:
      summary: Describe a secret, by its ID or its name
      parameters: [{name: includePlaceholder, in: query, schema: *flag}]
      responses: {"200": *secret, default: *error}
    post:
      summary: Give a secret a new value
      requestBody: {required: true, content: {application/json: {schema: {type: object, additionalProperties: false, required: [value], properties: {value: *text, metadata: *names}}}}}
      responses: {"200": *secret, default: *error}
    delete: {summary: Delete a secret, responses: *done}
  /volumes:
    post:
      summary: Create a volume
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [name], properties: {name: *text, quotaMB: *count}}}}}
      responses: {"201": *volume, default: *error}
    get:
      summary: List volumes
      responses:
        "200": {description: Volumes, content: {application/json: {schema: {type: array, items: {required: [volumeID, name]}}}}}
        default: *error
  /volumes/{id}:
    parameters: [*id]
    get: {summary: Describe a volume, responses: {"200": *volume, default: *error}}
    delete: {summary: Delete a volume and its files, responses: *done}
  /volumecontent/{id}/path:
    parameters: [*id, *path]
    get: {summary: Describe a path, security: &byVolume [{VolumeToken: []}], responses: {"200": *entry, default: *fault}}
    patch:
      summary: Set its owner or mode
      security: *byVolume
      requestBody: {content: {application/json: {schema: {type: object, properties: {uid: *count, gid: *count, mode: *count}}}}}
      responses: {"200": *entry, default: *fault}
    delete: {summary: "Remove it, with all below it", security: *byVolume, responses: {"204": {description: Done}, default: *fault}}
  /volumecontent/{id}/dir:
    parameters: [*id, *path]
    get:
      summary: List a directory
      security: *byVolume
      parameters: [{name: depth, in: query, schema: *count}]
      responses:
        "200": {description: Entries, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/VolumeEntry"}}}}}
        default: *fault
    post:
      summary: Make a directory, and with force its parents
      security: *byVolume
      parameters: [*uid, *gid, *mode, *force]
      responses: {"201": *entry, default: *fault}
  /volumecontent/{id}/file:
    parameters: [*id, *path]
    get: {summary: Read a file, security: *byVolume, responses: {"200": {description: Its bytes, content: *bytes}, default: *fault}}
    put:
      summary: Write a file, and with force replace one
      security: *byVolume
      parameters: [*uid, *gid, *mode, *force]
      requestBody: {content: *bytes}
      responses: {"201": *entry, default: *fault}

  /files:
    parameters:
      - {name: path, in: query, schema: *text}
      - {name: username, in: query, schema: *text}
      - {name: signature, in: query, schema: *text, description: In place of the access token}
      - {name: signature_expiration, in: query, schema: *count}
    get:
      summary: Download a file
      tags: [sandbox]
      security: &bySandbox [{AccessToken: []}]
      responses: {"200": &file {description: Its bytes, content: {"*/*": {}}}, "206": *file, default: *error}
    post:
      summary: Upload files
      tags: [sandbox]
      security: *bySandbox
      requestBody: {required: true, content: {<<: *bytes, multipart/form-data: {}}}
      responses:
        "200": {description: The files, content: {application/json: {schema: {type: array, items: {required: [name, path, type]}}}}}
        default: *error
  /archive:
    parameters:
      - {name: path, in: query, schema: *text}
      - {name: username, in: query, schema: *text}
    get:
      summary: Download a file or a tree as a tar archive, with its modes and links
      tags: [sandbox]
      security: *bySandbox
      parameters: [{name: follow, in: query, schema: *flag, description: If the path is a link}]
      responses: {"200": {description: The archive, content: {application/x-tar: {}}}, default: *error}
    post:
      summary: Unpack a tar archive
      tags: [sandbox]
      security: *bySandbox
      requestBody: {required: true, content: {application/x-tar: {}}}
      responses: {"200": *object, default: *error}
  /tunnel:
    get:
      summary: A WebSocket whose binary messages are a TCP connection to a port in the guest
      tags: [sandbox]
      security: *bySandbox
      parameters: [{name: port, in: query, required: true, schema: *count}]
      responses: {"101": {description: Connected}, default: *error}
  /signal:
    post:
      summary: Send a signal to a process's group
      tags: [sandbox]
      security: *bySandbox
      parameters:
        - {name: pid, in: query, required: true, schema: *count}
        - {name: name, in: query, required: true, schema: *text, description: Such as SIGINT}
      responses: *done
  /envs:
    get:
      summary: The variables that commands get
      tags: [sandbox]
      security: *bySandbox
      responses: {"200": {description: By name, content: {application/json: {schema: *names}}}, default: *error}
  /process.Process/{method}:
    parameters:
      - {name: method, in: path, required: true, schema: {enum: [Start, Connect, StreamInput, List, SendInput, CloseStdin, SendSignal, Update]}}
    post: &rpc
      summary: envd's service, in the Connect protocol with JSON
      tags: [sandbox]
      security: *bySandbox
      requestBody: {content: &messages {application/json: {schema: {type: object}}, application/connect+json: {}}}
      responses:
        "200": {description: A reply or a stream, content: *messages}
        default:
          description: A failure
          content: {application/json: {schema: {anyOf: [{$ref: "#/components/schemas/Fault"}, {$ref: "#/components/schemas/Error"}]}}}
  /filesystem.Filesystem/{method}:
    parameters:
      - {name: method, in: path, required: true, schema: {enum: [Stat, ListDir, MakeDir, Move, Remove, WatchDir, CreateWatcher, GetWatcherEvents, RemoveWatcher]}}
    post: *rpc
  /proxy/{path}:
    description: Any method, and WebSockets, go to that path on a port in a guest.
    parameters:
      - {name: path, in: path, required: true, schema: *text}
      - {name: X-Agentenv-Sandbox-Id, in: header, required: true, schema: *text}
      - {name: X-Agentenv-Target-Port, in: header, required: true, schema: *count}
      - {name: E2b-Traffic-Access-Token, in: header, schema: *text}
    get: {summary: The reverse proxy, security: [], responses: {default: {description: The guest's reply, content: {"*/*": {}}}}}

components:
  securitySchemes:
    ApiKey: {type: apiKey, in: header, name: X-API-Key}
    AccessToken: {type: apiKey, in: header, name: X-Access-Token}
    VolumeToken: {type: http, scheme: bearer}
  schemas:
    Error:
      type: object
      required: [code, message]
      properties: {code: *count, message: *text, error_code: *text}
    Quota:
      type: object
      additionalProperties: false
      properties:
        maxRunning: &most {type: [integer, "null"], minimum: 0}
        maxVcpus: *most
        maxMemoryMB: *most
        maxBuilds: *most
        maxStoredBytes: *most
    Team:
      type: object
      required: [teamID, name, apiKey, isDefault, quota]
      properties:
        teamID: *text
        name: *text
        apiKey: {const: "", description: Keys are stored only as hashes}
        isDefault: {type: boolean, description: Whether it is the caller's}
        quota: {$ref: "#/components/schemas/Quota"}
        usage:
          type: object
          required: [running, paused, vcpus, memoryMB, builds, storedBytes]
          additionalProperties: *count
    Key:
      type: object
      required: [id, teamID, name, mask, readOnly, createdAt, expiresAt]
      properties:
        id: *text
        teamID: *text
        name: *text
        key: *text
        mask: {type: object, required: [prefix, valueLength, maskedValuePrefix, maskedValueSuffix]}
        readOnly: *flag
        createdAt: *time
        expiresAt: *optional
    Fault:
      type: object
      required: [code, message]
      properties: {code: *text, message: *text}
    Network:
      type: object
      properties:
        allowOut: *texts
        denyOut: *texts
        dnsServers: *texts
        rules: {$ref: "#/components/schemas/NetworkRules"}
        egressProxy: {$ref: "#/components/schemas/EgressProxy"}
        allowPublicTraffic: *flag
        exposeLocalhostPorts: *flag
        maskRequestHost: *text
        httpsPorts: {type: array, items: *count}
    NetworkRules:
      type: object
      description: For each domain or *.domain, with or without a :PORT, the headers that its HTTPS requests get
      maxProperties: 64
      additionalProperties: {type: array, items: {type: object, properties: {transform: {type: object, properties: {headers: *names}}}}}
    EgressProxy:
      type: object
      description: A SOCKS5 proxy for all of the guest's TCP
      required: [address]
      properties:
        address: *text
        username: *text
        password: {type: string, writeOnly: true}
        tls: {type: object, required: [enabled], properties: {enabled: *flag, serverName: *text, caCert: {type: string, writeOnly: true}}}
    Secret:
      type: object
      additionalProperties: false
      required: [secretID, name, currentVersion, metadata, randomizedPlaceholder, createdAt, updatedAt]
      properties: {secretID: *text, name: *text, currentVersion: *count, metadata: *names, randomizedPlaceholder: *flag, placeholder: *text, createdAt: *time, updatedAt: *time}
    Durability:
      type: object
      additionalProperties: false
      properties: {onPause: *flag, intervalSeconds: *seconds, checkpoints: *flag}
    Children:
      type: array
      description: What each child of a fork has of its own, in the order of the reply
      minItems: 1
      maxItems: 100
      items: {type: object, additionalProperties: false, properties: {metadata: *names, envVars: *names}}
    NewSandbox:
      type: object
      properties:
        templateID: *text
        timeout: *count
        cpuCount: *count
        memoryMB: *count
        memory: *flag
        metadata: *names
        envVars: *names
        autoPause: *flag
        autoPauseMemory: *flag
        autoResume: {properties: {enabled: *flag}}
        pausedRetentionSeconds: *seconds
        durability: {$ref: "#/components/schemas/Durability"}
        allow_internet_access: *flag
        network: {$ref: "#/components/schemas/Network"}
        volumeMounts: &mounts {type: array, items: {required: [name, path], properties: {name: *text, path: *text}}}
        services: *ports
        customExtensionParams: {type: object}
    ColdStart:
      type: object
      allOf: [{$ref: "#/components/schemas/NewSandbox"}]
      required: [image]
      properties:
        image: *text
        diskSizeMB: *count
        startCmd: *text
        readyCmd: *text
        allowInternetAccess: *flag
        attachedDrives:
          type: array
          items:
            required: [driveID, source]
            properties:
              driveID: *text
              source: {required: [image], properties: {image: *text}}
              readOnly: *flag
              mountPath: *text
              subPath: *text
              diskSizeMB: *count
    Identity:
      type: object
      required: [sandboxID, templateID, clientID, envdVersion, cpuCount, memoryMB]
      properties: {sandboxID: *text, templateID: *text, clientID: *text, envdVersion: *text, alias: *text, cpuCount: *count, memoryMB: *count}
    Handle:
      type: object
      allOf: [{$ref: "#/components/schemas/Identity"}]
      required: [envdAccessToken]
      properties:
        envdAccessToken: *text
        trafficAccessToken: *text
        domain: *text
        recoveredFrom: {required: [sandboxID, checkpointID], properties: {sandboxID: *text, checkpointID: *text}}
    Listed:
      type: object
      allOf: [{$ref: "#/components/schemas/Identity"}]
      required: [state, startedAt, endAt, diskSizeMB, metadata, volumeMounts, pausedRetentionSeconds, expiresAt]
      properties:
        state: {enum: [running, paused]}
        startedAt: *time
        endAt: *time
        diskSizeMB: *count
        metadata: *names
        volumeMounts: *mounts
        pausedRetentionSeconds: *seconds
        expiresAt: {anyOf: [*time, {type: "null"}]}
        pauseMode: {enum: [full, filesystem]}
        timeLeftSeconds: {type: integer, minimum: 0, description: "While paused, what remained of its timeout when it stopped"}
        lastStop: {$ref: "#/components/schemas/Stop"}
    Detail:
      type: object
      allOf: [{$ref: "#/components/schemas/Listed"}, {$ref: "#/components/schemas/Handle"}]
      required: [lifecycle, allowInternetAccess, network]
      unevaluatedProperties: false
      properties:
        lifecycle: {required: [onTimeout, autoResume], properties: {onTimeout: {enum: [kill, pause]}, autoResume: *flag}}
        allowInternetAccess: *flag
        network: {$ref: "#/components/schemas/Network"}
    Point:
      type: object
      required: [sandboxID, parentID, name, createdAt, addedBytes]
      properties: {sandboxID: *optional, parentID: *optional, name: *optional, createdAt: *time, addedBytes: *count}
    Checkpoint:
      type: object
      allOf: [{$ref: "#/components/schemas/Point"}]
      required: [checkpointID]
      properties:
        checkpointID: *text
        durability: {enum: [local, uploading, durable, failed]}
        durabilityError: *optional
        automatic: *flag
    Lineage:
      type: object
      required: [sandboxID, nodes, truncated]
      properties:
        sandboxID: *text
        truncated: *flag
        nodes:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/Point"}]
            required: [id, kind, deleted]
            properties:
              id: *text
              kind: {enum: [template, checkpoint, snapshot, fork, sandbox]}
              deleted: *flag
              startID: *text
              buildID: *text
              content:
                description: What the node holds of the point. A snapshot has `buildID` instead.
                properties: {hasMemory: *flag, cpuCount: *count, memoryMB: *count}
              state: {enum: [starting, running, paused]}
    Diff:
      type: object
      required: [changes, truncated]
      properties:
        truncated: *flag
        changes: &changes
          type: array
          items:
            required: [path, kind, type, size, mode]
            properties:
              path: *text
              pathBase64: {type: string, description: Only for a path that is not UTF-8}
              kind: {enum: [added, modified, deleted]}
              type: {enum: [file, directory, symlink, other]}
              size: *count
              mode: *count
    NewRun:
      type: object
      required: [cmd]
      properties:
        cmd: {type: string, description: A script for bash}
        cwd: *text
        user: *text
        envs: *names
        stdin: *text
        stdinBase64: *text
        timeout: {type: number, description: Seconds of the guest's running time}
        maxOutputBytes: {type: integer, minimum: 0, maximum: 4194304, default: 1048576}
    ListedRun:
      type: object
      required: [runID, sandboxID, kind, cmd, pid, state, startedAt, endedAt, ended, exitCode, signal, cause, stdoutBytes, stderrBytes, truncated]
      properties:
        runID: *text
        sandboxID: *text
        kind: {enum: [run, grade]}
        cmd: {type: string, description: "Its first 1,000 characters"}
        pid: {type: [integer, "null"]}
        state: {enum: [running, paused, ended]}
        startedAt: *text
        endedAt: {type: [string, "null"]}
        ended: {enum: [exited, signalled, timeout, out_of_memory, guest_died, platform, null]}
        exitCode: {type: [integer, "null"]}
        signal: {type: [integer, "null"]}
        cause: {type: [string, "null"], description: "For guest_died and platform, and while it is paused"}
        stdoutBytes: *count
        stderrBytes: *count
        truncated: *flag
    Run:
      type: object
      allOf: [{$ref: "#/components/schemas/ListedRun"}]
      required: [stdout, stderr]
      properties:
        stdout: *text
        stderr: *text
        stdoutBase64: {type: string, description: Only for output that is not UTF-8}
        stderrBase64: {type: string, description: Only for output that is not UTF-8}
    NewGrade:
      type: object
      allOf: [{$ref: "#/components/schemas/NewRun"}]
      required: [paths]
      properties:
        from: {type: string, default: start}
        paths: *texts
        exclude: *texts
        files: *names
        archive: {required: [archiveID], properties: {archiveID: *text, path: {type: string, default: /}}}
        collect: *texts
    Grade:
      type: object
      allOf: [{$ref: "#/components/schemas/Run"}]
      required: [changes, skipped, memoryLost, files, filesBase64]
      properties:
        memoryLost: {type: [string, "null"], description: "If the graded sandbox had lost its memory, and so its last writes: the cause"}
        changes: *changes
        skipped: {type: array, items: {required: [path, reason], properties: {path: *text, reason: *text}}}
        files: {type: object, additionalProperties: {type: [string, "null"]}}
        filesBase64: *names
    Stop:
      type: object
      required: [cause, outcome, detail, at]
      properties: {cause: *text, outcome: {enum: [paused, gone]}, detail: *text, at: *time}
    SandboxRecord:
      type: object
      required: [sandboxID, templateID, startedAt, cpuCount, memoryMB, diskSizeMB, retentionExpired, eventsRetentionExpired, teamID, state, metadata, stops, egress]
      properties:
        alias: *text
        startedAt: *time
        stoppedAt: *optional
        domain: *optional
        state: {enum: [running, paused, gone]}
        metadata: *names
        stops: {type: array, items: {$ref: "#/components/schemas/Stop"}}
        egress:
          type: array
          items:
            type: object
            required: [at, decision, protocol]
            properties: {at: *time, decision: {enum: [allowed, denied]}, by: {enum: [policy, node, limit]}, protocol: *text, host: *text, address: *text, port: *count, skipped: *count}
    SandboxEvent:
      type: object
      required: [id, version, type, timestamp, eventData, sandboxId, sandboxExecutionId, sandboxTemplateId, sandboxBuildId, sandboxTeamId]
      properties: {type: *eventType, timestamp: *time, eventData: {type: object}}
      additionalProperties: *text
    WebhookSettings:
      type: object
      properties: {name: *text, url: *text, events: {type: array, items: *eventType}, enabled: *flag, signatureSecret: *text}
    Webhook:
      type: object
      required: [id, teamId, name, createdAt, url, enabled, events]
      properties: {id: *text, teamId: *text, name: *text, createdAt: *time, url: *text, enabled: *flag, events: *texts}
      additionalProperties: false
    WebhookDeliveries:
      type: object
      required: [data, nextCursor]
      properties:
        nextCursor: *optional
        data:
          type: array
          items:
            type: object
            required: [eventId, eventType, sandboxId, attempts]
            properties: {attempts: {type: array, items: {$ref: "#/components/schemas/WebhookAttempt"}}}
    WebhookAttempt:
      type: object
      required: [id, teamId, webhookId, eventId, sandboxId, eventType, status, durationMs, requestBody, requestHeaders, requestUrl, errorClass, timestamp]
      properties:
        status: {enum: [success, failed]}
        durationMs: *count
        timestamp: *time
        responseBody: *optional
        responseHeaders: *optional
        responseHttpStatusCode: {type: [integer, "null"]}
        errorClass: {enum: [null, http_error, dns_error, timeout, transport_error, request_error, signature_error]}
        errorMessage: *optional
    WebhookSums:
      type: object
      required: [total, failed, durationMs]
      properties: {total: *count, failed: *count, durationMs: {type: object, required: [minimum, average, maximum]}}
    Act:
      type: object
      required: [id, timestamp, keyID, teamID, nodeID, method, path, status, details]
      properties: {timestamp: *time, status: {type: [integer, "null"]}, details: {type: object}}
    Metric:
      type: object
      required: [timestamp, timestampUnix, cpuCount, cpuUsedPct, memUsed, memTotal, memCache, diskUsed, diskTotal]
      properties: {timestamp: *time, cpuUsedPct: {type: number, minimum: 0, maximum: 100}}
      additionalProperties: {type: integer}
    Process:
      type: object
      required: [pid, parentPid, user, state, command, cpuSeconds, residentBytes]
      properties: {user: *text, state: *text, command: *text, cpuSeconds: {type: number}}
      additionalProperties: *count
    Port:
      type: object
      required: [port, address, pid, command]
      properties: {port: *count, address: *text, pid: {type: [integer, "null"]}, command: *optional}
    Layer:
      type: object
      required: [digest, kind, source, sizeBytes, cachedBytes]
      properties: {digest: *text, kind: {enum: [disk, drive, memory]}, source: {enum: [local, repository, registry]}}
      additionalProperties: *count
    Latency:
      type: object
      required: [count, totalSeconds, buckets]
      properties:
        count: *count
        totalSeconds: {type: number}
        buckets: {type: array, description: "Pairs of seconds, and how many took at most that long", items: {type: array}}
    LogEntry:
      type: object
      required: [timestamp, level, message]
      properties: {timestamp: *time, level: {enum: [debug, info, warn, error]}, message: *text, step: *text, fields: *names}
    Snapshot:
      type: object
      required: [snapshotID, buildID, names, cpuCount, memoryMB, diskSizeMB, createdAt, updatedAt]
      properties: {snapshotID: *text, buildID: *text, names: *texts, createdAt: *time, updatedAt: *time}
      additionalProperties: *count
    Credentials:
      type: object
      properties: {type: {enum: [registry, aws, gcp]}}
      propertyNames: {enum: [type, username, password, awsAccessKeyId, awsSecretAccessKey, awsRegion, serviceAccountJson]}
      additionalProperties: *text
    Recipe:
      type: object
      properties:
        fromImage: *text
        fromTemplate: *text
        fromImageRegistry: {$ref: "#/components/schemas/Credentials"}
        addUser: *flag
        dockerfile:
          type: object
          required: [text, filesHash]
          properties:
            text: *text
            name: *text
            filesHash: *text
            target: *text
            image: *text
            buildArgs: {type: object, additionalProperties: *text}
            secrets: {description: In base64, type: object, additionalProperties: *text}
        compose:
          type: object
          required: [files, filesHash]
          properties:
            files: {type: array, items: {type: object, properties: {path: *text, text: *text}}}
            filesHash: *text
            directory: *text
            variables: {type: object, additionalProperties: *text}
            buildArgs: {type: object, additionalProperties: *text}
            secrets: {description: In base64, type: object, additionalProperties: *text}
        startCmd: *text
        readyCmd: *text
        force: *flag
        steps:
          type: array
          items:
            required: [type]
            properties: {type: {enum: [RUN, COPY, ADD, ENV, ARG, WORKDIR, USER]}, args: *texts, filesHash: *text, force: *flag}
    Build:
      type: object
      required: [buildID, status, createdAt, updatedAt, cpuCount, memoryMB, tags]
      properties: {buildID: *text, status: *status, createdAt: *time, updatedAt: *time, cpuCount: *count, memoryMB: *count, tags: *texts, expiresAt: *time}
    Template:
      type: object
      required: [templateID, buildID, names, aliases, public, cpuCount, memoryMB, diskSizeMB, createdAt, updatedAt, buildStatus, defaultBuild]
      properties:
        templateID: *text
        buildID: *text
        names: *texts
        aliases: *texts
        public: *flag
        cpuCount: *count
        memoryMB: *count
        diskSizeMB: *count
        createdAt: *time
        updatedAt: *time
        buildStatus: *status
        isOwn: {type: boolean, description: Whether the caller's team can change it}
        defaultBuild: {$ref: "#/components/schemas/Build"}
        builds: {type: array, items: {$ref: "#/components/schemas/Build"}}
        imageConfig: {description: The `config` section of an OCI image's configuration, type: object}
    Volume:
      type: object
      required: [volumeID, name, token, quotaMB, usedBytes]
      properties: {volumeID: *text, name: *text, token: *text, domain: *text, quotaMB: *count, usedBytes: *count}
    VolumeEntry:
      type: object
      required: [name, path, type, size, mode, uid, gid, atime, mtime, ctime]
      properties: {name: *text, path: *text, target: *text, type: {enum: [file, directory, symlink, unknown]}, atime: *time, mtime: *time, ctime: *time}
      additionalProperties: *count
    Node:
      type: object
      required: [id, status]
      if: {properties: {status: {const: unhealthy}}}
      then: {required: [url, lastSeen]}
      else: {required: [version, vmm, machineInfo, metrics, sandboxCount, sandboxPausedCount, sandboxStartingCount, createSuccesses, createFails]}
      properties:
        id: *text
        version: *text
        vmm: *text
        blockDevice: {enum: [ublk, fuse]}
        status: {enum: [ready, draining, unhealthy]}
        url: *text
        lastSeen: *time
        drainFailure: {$ref: "#/components/schemas/Error"}
        machineInfo: *names
        metrics: {type: object}
        sandboxQueuedCount: {<<: *count, description: "The part of sandboxStartingCount that waits for room or for its turn"}
        refusals: {description: "Since the daemon started, by the resource that was short", additionalProperties: *count}
        stops: {description: "Since the daemon started, by cause", additionalProperties: *count}
        cache: {required: [usedBytes, limitBytes], additionalProperties: *count}
        latencies: {additionalProperties: {$ref: "#/components/schemas/Latency"}}
        builds: {type: array, items: {required: [templateID, buildID, name, status, createdAt], properties: {status: *status}}}
      additionalProperties: *count
