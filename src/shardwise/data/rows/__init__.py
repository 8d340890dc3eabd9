"""From records to samples: shapes, messages, tools, and the marks that decide what carries loss."""
