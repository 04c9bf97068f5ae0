"""The experiments of Neiberg (2001) and Toledano et al. (2008), on any corpus."""
