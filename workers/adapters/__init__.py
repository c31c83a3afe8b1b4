"""The built-in adapters. They use only what any adapter may."""
