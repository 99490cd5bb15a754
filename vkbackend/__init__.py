"""Run GGUF language models on Vulkan."""
