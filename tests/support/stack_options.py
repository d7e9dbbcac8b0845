"""Values with which the package-scoped stacks are started, and on which their tests depend."""

# integration/apis
SHORT_CONTEXT_LENGTH = 200

# integration/service
AGENT_SHORT_CONTEXT_LENGTH = 600
MCP_TIMEOUT_S = 3
API_KEY = "first-tenant-key"
OTHER_TENANT_API_KEY = "other-tenant-key"

# integration/workers/jobs
ENGINE_CAPACITY = 16
MAX_BATCH_LINES = 1000
