"""Pictures in and out of a pipeline: results, previews, masks and image prompts."""
