"""Text-prompted verification with adapted phonetic HMMs (Toledano and others, 2008)."""
