# Replaces the chat pool with vLLM. List this component after `pools`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - vllm.yaml
patches:
  # Name each replica, and not the service, so that a call stays with its prefix cache.
  - target: {kind: Deployment, name: stayline-worker}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/3, value: --option=chat_pool=chat}
      - op: replace
        path: /spec/template/spec/containers/0/args/3
        value: --option=chat_url=http://vllm-0.vllm:8000/v1,http://vllm-1.vllm:8000/v1
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --option=chat=Qwen/Qwen3-4B-Instruct-2507
  - patch: |
      {$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: stayline-chat}}
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: stayline-chat}
