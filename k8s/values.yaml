# Folders of components/, applied in this order. docs/operate/kubernetes.md says what each adds and needs.
components: [cpu]

# A Hugging Face name, and the commit of it that all pods load. Unset: those of the base, or of a component.
model: ""
revision: ""

image:
  registry: "" # such as registry.example, to which you have pushed the Dockerfile's images
  tag: "" # unset: this chart's version
  pullSecrets: []

# `env` has options as variables, such as TOKENLOOM_MAX_QUEUE: 256. See docs/reference/options.md.
router:
  processes: 1 # each adds the base's requests and limit again, unless `resources` sets them
  env: {}
  resources: {}
  nodeSelector: {}
worker:
  env: {}
  resources: {}
  nodeSelector: {}
  replicas: null # leave it unset beside the component autoscaling

# With the component split: what differs from `worker` in resources, nodeSelector and replicas.
prefill: {}
decode: {}

# For all else: parts of objects, each with its kind and name, which are merged in last.
patches: []
