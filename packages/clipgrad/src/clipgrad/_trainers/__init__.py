"""All that clipgrad knows of Accelerate, Transformers and Lightning, their private names included."""
