# Give 'allocation.widths=[...]', one for each layer.
kind: manual
